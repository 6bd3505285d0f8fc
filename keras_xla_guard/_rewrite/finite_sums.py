"""Tests many tensors for NaN and infinity at once, with few kernels and few reads."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import tensorflow as tf

from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.ir import Value
from keras_xla_guard._rewrite.templates import splice

# Smaller tensors are joined, since each reduction is a kernel of its own.
_LARGEST_JOINED_ON_A_CPU, _LARGEST_JOINED_ON_A_GPU = 4096, 1 << 15
# A GPU reduces a longer vector in two kernels.
_PARTS = 256
Axes = tuple[int, ...]


def assert_finite(builder: Builder, values: Iterable[Value], device_type: str) -> None:
    test = _by_sums if device_type == "CPU" else _by_one_vector
    builder.node("Assert", test(builder, _real_parts(builder, values)), [builder.constant(0)])


def _is_small(value: Value, largest: int) -> bool:
    return (value.shape.num_elements() or largest + 1) <= largest


def _by_sums(builder: Builder, values: Iterable[Value]) -> Value:
    axis, flat = builder.constant(0), builder.constant([-1])
    small, large = list[Value](), list[Value]()
    for value in values:
        # Times zero, every finite number is 0, so that the sum cannot overflow.
        zeros = builder.value("Mul", value, builder.constant(0, value.dtype))
        zeros = builder.value("Reshape", builder.value("Cast", zeros, DstT=tf.float32), flat)
        (small if _is_small(value, _LARGEST_JOINED_ON_A_CPU) else large).append(zeros)
    large += [builder.value("ConcatV2", small, axis)] if len(small) > 1 else small
    total = builder.value("AddN", [builder.value("Sum", each, axis) for each in large])
    return builder.value("Equal", total, builder.constant(0.0))


def _by_one_vector(builder: Builder, values: Iterable[Value]) -> Value:
    axis, flat, pieces = builder.constant(0), builder.constant([-1]), list[Value]()
    for value in values:
        piece = builder.value("Reshape", builder.value("IsFinite", value), flat)
        piece.node.shapes = [tf.TensorShape([None])]
        is_small = _is_small(value, _LARGEST_JOINED_ON_A_GPU)
        pieces += [piece] if is_small else splice(builder, _all_in_parts, [piece])
    if len(pieces) > 1:
        # Without the barrier, XLA takes the reduction apart again, into a kernel for each piece.
        pieces = [
            builder.value("XlaOptimizationBarrier", [builder.value("ConcatV2", pieces, axis)])
        ]
    return builder.value("All", pieces[0], axis)


def _all_in_parts(truths: tf.Tensor) -> tf.Tensor:
    """Only the first of the two kernels, since all vectors can share the second."""
    padded = tf.pad(truths, [[0, -tf.size(truths) % _PARTS]], constant_values=True)
    return tf.reduce_all(tf.reshape(padded, [_PARTS, -1]), 1)


def _real_parts(builder: Builder, values: Iterable[Value]) -> Iterator[Value]:
    for value in values:
        if value.dtype.is_complex:
            yield from (
                builder.value(op, value, Tout=value.dtype.real_dtype) for op in ("Real", "Imag")
            )
        else:
            yield value


def edges_of_a_product(builder: Builder, value: Value) -> list[Value]:
    """The first row and column of a kernel's gradient, or nothing if `value` is none.

    A NaN or an infinity in one factor spoils a whole row or column, and so shows in those.
    """
    is_large = (value.shape.num_elements() or 0) > _PARTS
    if not (is_large and value.node.origin.is_gradient and value.dtype != tf.float16):
        return []
    return [splice(builder, _first_along, [value], axes)[0] for axes in _free_axes(value)]


def _free_axes(value: Value) -> list[Axes]:
    """For each factor of a product, the axes of the result that come from it alone."""
    node = value.node
    if node.op == "Reshape" and node.inputs[0].node.op == "Sum":
        # A kernel that every batch shares gets the sum of their products.
        product = node.inputs[0].node.inputs[0]
        is_batched = product.node.op == "BatchMatMulV2" and product.shape.rank is not None
        return [(0,), (1,)] if is_batched and product.shape[-2:] == value.shape else []
    if node.op == "Einsum" and len(node.inputs) == 2 and b"." not in node.attrs["equation"].s:
        factors, result = node.attrs["equation"].s.decode().split("->")
        pairs = zip(factors.split(","), factors.split(",")[::-1], strict=True)
        return [
            tuple(i for i, name in enumerate(result) if name in own and name not in other)
            for own, other in pairs
        ]
    return [(0,), (1,)] if node.op == "MatMul" else []


def _first_along(axes: Axes, x: tf.Tensor) -> tf.Tensor:
    return x[tuple(slice(1) if axis in axes else slice(None) for axis in range(x.shape.rank))]
