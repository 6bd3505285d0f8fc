"""Ops that combine positions. The padding is first filled with a value that changes nothing."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from keras_xla_guard._graph.ir import Value
from keras_xla_guard._rewrite.lengths.sizes import Dimension, padded_axes
from keras_xla_guard._rewrite.lengths.walk import At, handles
from keras_xla_guard._rewrite.padding.reductions import neutral, subscripts


@handles("Sum Mean Prod Max Min All Any EuclideanNorm ArgMax ArgMin")
def reduction(at: At) -> None:
    op, axes, x = at.node.op.removeprefix("Arg"), at.axes(0), at.node.inputs[0]
    reduced, keeps = at.axis_numbers(1, len(axes)), at.attr("keep_dims", False)
    at.fill(0, neutral(op, x.dtype), reduced)
    kept = ((axis, 1 if axis in reduced else size) for axis, size in enumerate(axes))
    at.set_axes(size for axis, size in kept if keeps or axis not in reduced)
    if op == "Mean" and set(reduced).intersection(padded_axes(tuple(axes))):
        counts = [axes[axis] for axis in set(reduced)]
        if not x.dtype.is_floating or None in counts:
            raise at.refusal()
        factors = [
            at.scope.builder.constant(axes[axis])
            if isinstance(axes[axis], int)
            else at.scope.true_size(x, axis)
            for axis in sorted(set(reduced))
        ]
        values = [at.node.inputs[0], *factors]
        at.replace_output(at.like(at.output, _mean, values, tuple(reduced), keeps))


def _mean(axes: tuple[int, ...], keepdims: bool, zeroed: tf.Tensor, *sizes: tf.Tensor) -> tf.Tensor:
    wide = tf.float64 if zeroed.dtype == tf.float64 else tf.float32
    total = tf.reduce_sum(tf.cast(zeroed, wide), axes, keepdims)
    count = tf.cast(tf.reduce_prod(tf.stack(sizes)), wide)
    return tf.cast(total / count, zeroed.dtype)


@handles("BiasAddGrad")
def sum_over_positions(at: At) -> None:
    at.fill(0)
    at.set_axes([at.axes(0)[1 if at.attr("data_format") == "NCHW" else -1]])


@handles("L2Loss")
def sum_of_squares(at: At) -> None:
    at.fill(0)


@handles("Softmax LogSoftmax")
def softmax(at: At) -> None:
    axes, x = at.axes(0), at.node.inputs[0]
    if len(axes) - 1 in padded_axes(tuple(axes)):
        values = [x, at.scope.true_size(x, len(axes) - 1)]
        at.node.inputs[0] = at.like(x, _without_weight_from, values)
    at.set_axes(axes)


def _without_weight_from(x: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.range(tf.shape(x)[-1]) < length, x, tf.constant(float("-inf"), x.dtype))


@handles("Cumsum Cumprod")
def running_total(at: At) -> None:
    axes = at.axes(0)
    at.fill(0, int(at.node.op == "Cumprod"), at.axis_numbers(1, len(axes)))
    at.set_axes(axes)


@handles("TopKV2")
def top_k(at: At) -> None:
    (*axes, length), count = at.axes(0), at.constant(1)
    at.sizes.require("LessEqual", count, length)
    at.fill(0, neutral("Max", at.node.dtypes[0]), [len(axes)])
    at.set_axes([*axes, count])


@handles("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum")
def product(at: At) -> None:
    shapes = [at.axes(place) for place in range(len(at.node.inputs))]
    operands, result = subscripts(at.node, [len(each) for each in shapes])
    sizes: dict[str, Dimension] = {}
    for place, (names, shape) in enumerate(zip(operands, shapes, strict=True)):
        for name, size in zip(names, shape, strict=True):
            (sizes[name],) = at.broadcast([sizes.get(name, 1)], [size])
        at.fill(place, 0, [axis for axis, name in enumerate(names) if name not in result])
    at.set_axes(sizes[name] for name in result)


@handles("Where")
def true_positions(at: At) -> None:
    at.fill(0)


@handles("Unique")
def unique(at: At) -> None:
    """Repeats of the first element add no new one, unless it is NaN, which equals nothing."""
    x = at.node.inputs[0]
    if x.dtype.is_floating or x.dtype.is_complex:
        raise at.refusal()
    at.fill(0, at.call(_first, [x]))
    at.walk.note(Value(at.node, 1), at.axes(0))


def _first(x: tf.Tensor) -> Any:
    return x[0]
