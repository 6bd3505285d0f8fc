"""Identities that XLA cannot see through. Each is a select, which fuses into the ops around it.

XLA simplifies by the laws of real numbers, and LLVM joins a product and a sum without rounding in
between. A plain kernel rounds, overflows and makes NaN after every op.
"""

from __future__ import annotations

from collections.abc import Collection

import tensorflow as tf

from keras_xla_guard._graph.ir import Value

# Ops that XLA drops, or moves out of the way, before it looks for a pattern.
_TRANSPARENT = frozenset(
    "BroadcastTo EnsureShape ExpandDims Identity Neg Reshape Squeeze StopGradient Transpose".split()
)
# XLA divides by a constant, and so takes a mean, by multiplying.
PRODUCTS = frozenset("Div Mean Mul Pow RealDiv Square SquaredDifference".split())


def is_made_by(value: Value, op_types: Collection[str]) -> bool:
    while value.node.op in _TRANSPARENT:
        value = value.node.inputs[0]
    return value.node.op in op_types


def _is_nan(x: tf.Tensor) -> tf.Tensor:
    """The same HLO as `IsNan`, which TensorFlow takes 5 ms to lower, since it goes through MLIR."""
    return tf.not_equal(x, x)


def opaque(x: tf.Tensor) -> tf.Tensor:
    if x.dtype.is_integer:
        lowest = tf.constant(x.dtype.min, x.dtype)
        return tf.where(tf.equal(x, lowest), lowest, x)
    return tf.where(_is_nan(x), tf.constant(float("nan"), x.dtype), x)


def rounded(x: tf.Tensor) -> tf.Tensor:
    """`x` in just the bits of its type. XLA may otherwise keep it in a wider one."""
    bits = {2: tf.int16, 4: tf.int32, 8: tf.int64}[x.dtype.size]
    return tf.bitcast(opaque(tf.bitcast(x, bits)), x.dtype)


def true_divisor(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """`y`, such that XLA really divides `x` by it.

    It multiplies by the reciprocal of a constant or broadcast divisor, and 41 * (1 / 41) < 1.
    """
    return tf.where(_is_nan(x), x, y)


def ones_where(condition: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """A mask to multiply by. XLA makes a select of a product with a cast, and so drops a NaN."""
    return tf.where(condition, tf.ones([], dtype), tf.zeros([], dtype))
