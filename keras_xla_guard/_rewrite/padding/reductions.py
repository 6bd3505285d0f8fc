"""Ops that combine rows. The padding is first filled with a value that changes nothing."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from keras_xla_guard._graph.ir import Node, Value
from keras_xla_guard._rewrite.padding.walk import At, handles
from keras_xla_guard._rewrite.rules._opaque import true_divisor
from keras_xla_guard._rewrite.templates import Declined


def neutral(op: str, dtype: tf.DType) -> Any:
    """The value that changes no result of that reduction.

    It can tie with a true value, but the padding comes last, and the first of equals wins.
    """
    if op not in ("Max", "Min"):
        return int(op in ("Prod", "All"))
    if dtype.is_floating:
        lowest, highest = float("-inf"), float("inf")
    elif dtype.is_integer:
        lowest, highest = int(dtype.min), int(dtype.max)
    elif dtype.is_bool:
        lowest, highest = 0, 1
    else:
        raise Declined(f"{dtype.name} has no value that {op} would pass over")
    return lowest if op == "Max" else highest


@handles("Sum Mean Prod Max Min All Any")
def reduction(at: At) -> None:
    op, count = at.node.op, at.shared_count(0)
    if op == "Sum" and at.node.source.inputs[1].node.op == "BroadcastGradientArgs":
        at.fill_padding(0)
        at.walk.unsettled.add(Value(at.node))
        return
    axes = tuple(axis % at.rank(0) for axis in tf.nest.flatten(at.constant(1)))
    at.only_padded(0)
    if 0 not in axes:
        at.mark_padded(count)
        return
    at.fill_padding(0, neutral(op, at.inputs[0].dtype))
    if op == "Mean":
        if not at.inputs[0].dtype.is_floating:
            raise at.refusal()
        at.replace(at.call(_mean, [at.inputs[0], count], axes, at.attr("keep_dims")))


def _mean(axes: tuple[int, ...], keepdims: bool, zeroed: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    wide = tf.float64 if zeroed.dtype == tf.float64 else tf.float32
    terms = tf.cast(count, wide)
    for axis in set(axes) - {0}:
        terms *= tf.cast(tf.shape(zeroed)[axis], wide)
    total = tf.reduce_sum(tf.cast(zeroed, wide), axes, keepdims)
    return tf.cast(total / true_divisor(total, terms), zeroed.dtype)


@handles("BiasAddGrad L2Loss")
def sum_of_everything(at: At) -> None:
    if at.node.op == "BiasAddGrad" and at.rank(0) < 2:
        raise at.refusal()
    at.fill_padding(0)


@handles("MatMul BatchMatMulV2 BatchMatMulV3 Einsum")
def product(at: At) -> None:
    operands, result = subscripts(at.node, [*map(at.rank, range(len(at.node.inputs)))])
    padded = [place for place in range(len(operands)) if at.count(place)]
    labels = {operands[place][0] for place in padded}
    if len(labels) > 1:
        raise at.refusal()
    (rows,) = labels
    for place, operand in enumerate(operands):
        if operand.count(rows) != int(place in padded):
            raise at.refusal()
    count = at.shared_count(*padded)
    if result.startswith(rows):
        at.mark_padded(count)
    elif rows in result:
        raise at.refusal()
    else:
        for place in padded:
            at.fill_padding(place)


def subscripts(node: Node, ranks: list[int]) -> tuple[list[str], str]:
    """The product as an einsum, with digits for the axes of an ellipsis."""
    if node.op == "Einsum":
        equation = node.attrs["equation"].s.decode()
    else:
        flags = {name for name, attr in node.attrs.items() if attr.b}
        left = "ji" if flags & {"transpose_a", "adj_x"} else "ij"
        right = "kj" if flags & {"transpose_b", "adj_y"} else "jk"
        equation = f"...{left},...{right}->...ik"
    inputs, result = equation.split("->")
    operands, widest = [], ""
    for place, operand in enumerate(inputs.split(",")):
        axes = "9876543210"[10 - (ranks[place] - len(operand) + 3) :] * ("..." in operand)
        operands.append(operand.replace("...", axes))
        widest = max(widest, axes, key=len)
    return operands, result.replace("...", widest)
