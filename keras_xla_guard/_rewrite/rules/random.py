"""Random draws that equal the plain kernels'.

The Philox bits are the same in and out of XLA; what differs is the step from bits to numbers.
"""

from __future__ import annotations

import math

import numpy as np
import tensorflow as tf

from keras_xla_guard._rewrite.registry import Op, require_constant, rule
from keras_xla_guard._rewrite.templates import Declined, require

_PHILOX, _AUTO = 1, 3
# The key with which TensorFlow scrambles a seed.
_SCRAMBLE_KEY = 0x02461E29_3EC8F720
# For each float type: the integer type of its size, its mantissa's bits, and the bits of 1.0.
_LAYOUTS = {
    tf.float16: (tf.uint16, 10, 0x3C00),
    tf.bfloat16: (tf.uint16, 7, 0x3F80),
    tf.float32: (tf.uint32, 23, 0x3F800000),
    tf.float64: (tf.uint64, 52, 0x3FF << 52),
}


def philox_words(count: tf.Tensor, key: tf.Tensor, counter: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=[count], key=key, counter=counter, alg=_PHILOX, dtype=tf.uint32
    )


def unsigned(number: int, dtype: tf.DType = tf.uint64) -> tf.Tensor:
    return tf.constant(np.array(number, dtype.as_numpy_dtype))


def _join(high: tf.Tensor, low: tf.Tensor) -> tf.Tensor:
    shifted = tf.bitwise.left_shift(tf.cast(high, tf.uint64), unsigned(32))
    return tf.bitwise.bitwise_or(shifted, tf.cast(low, tf.uint64))


def require_philox(algorithm: tf.Tensor) -> None:
    if require_constant(algorithm, "its algorithm") not in (_PHILOX, _AUTO):
        raise Declined("it does not use the Philox algorithm")


def uniforms(count: tf.Tensor, key: tf.Tensor, counter: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """The first `count` numbers in [0, 1) that a plain kernel makes of a stream."""
    if dtype not in _LAYOUTS:
        raise Declined(f"it draws {dtype.name}")
    integer, mantissa, one = _LAYOUTS[dtype]
    if dtype == tf.float64:
        pairs = tf.reshape(philox_words(2 * count, key, counter), [-1, 2])
        bits = _join(pairs[:, 0], pairs[:, 1])
    else:
        bits = tf.cast(philox_words(count, key, counter), integer)
    fraction = tf.bitwise.bitwise_and(bits, unsigned(2**mantissa - 1, integer))
    return tf.bitcast(tf.bitwise.bitwise_or(fraction, unsigned(one, integer)), dtype) - 1


def box_muller(uniform: tf.Tensor) -> tf.Tensor:
    """Normal numbers, two from each two uniform ones."""
    pairs = tf.reshape(uniform, [-1, 2])
    radius = tf.sqrt(-2 * tf.math.log(tf.maximum(pairs[:, 0], 1e-7)))
    angle = 2 * math.pi * pairs[:, 1]
    return tf.reshape(tf.stack([tf.sin(angle) * radius, tf.cos(angle) * radius], 1), [-1])


def _elements(shape: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.reduce_prod(shape), tf.int32)


@rule("StatelessRandomUniformV2", finding="random-rewritten")
def uniform_from_bits(
    op: Op, shape: tf.Tensor, key: tf.Tensor, counter: tf.Tensor, algorithm: tf.Tensor
) -> tf.Tensor:
    require_philox(algorithm)
    return tf.reshape(uniforms(_elements(shape), key, counter, op.attr("dtype")), shape)


@rule("StatelessRandomNormalV2", finding="random-rewritten")
def normal_from_bits(
    op: Op, shape: tf.Tensor, key: tf.Tensor, counter: tf.Tensor, algorithm: tf.Tensor
) -> tf.Tensor:
    require_philox(algorithm)
    dtype, count = op.attr("dtype"), _elements(shape)
    wide = tf.float64 if dtype == tf.float64 else tf.float32
    normal = box_muller(uniforms(count + count % 2, key, counter, wide))
    return tf.reshape(tf.cast(normal[:count], dtype), shape)


def _integers(shape: tf.Tensor, key: tf.Tensor, counter: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    if dtype.size == 4:
        return tf.reshape(philox_words(_elements(shape), key, counter), shape)
    pairs = tf.reshape(philox_words(2 * _elements(shape), key, counter), [-1, 2])
    return tf.reshape(_join(pairs[:, 1], pairs[:, 0]), shape)


@rule("StatelessRandomUniformFullIntV2", finding="random-rewritten")
def any_integer_from_bits(
    op: Op, shape: tf.Tensor, key: tf.Tensor, counter: tf.Tensor, algorithm: tf.Tensor
) -> tf.Tensor:
    require_philox(algorithm)
    return tf.bitcast(_integers(shape, key, counter, op.attr("dtype")), op.attr("dtype"))


@rule("StatelessRandomUniformIntV2", finding="random-rewritten")
def integer_from_bits(
    op: Op,
    shape: tf.Tensor,
    key: tf.Tensor,
    counter: tf.Tensor,
    algorithm: tf.Tensor,
    low: tf.Tensor,
    high: tf.Tensor,
) -> tf.Tensor:
    require_philox(algorithm)
    require(low < high)
    bits = _integers(shape, key, counter, low.dtype)
    return low + tf.bitcast(bits % tf.bitcast(high - low, bits.dtype), low.dtype)


@rule("StatelessRandomGetKeyCounter", finding="")
def scramble_seed(op: Op, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    counter = tf.bitcast(tf.cast(seed, tf.int64), tf.uint64)
    mixed = philox_words(tf.constant(4), unsigned(_SCRAMBLE_KEY)[None], counter)
    words = _join(mixed[1::2], mixed[0::2])
    return words[:1], tf.stack([unsigned(0), words[1]])


@rule("StatelessRandomGetKeyCounterAlg", finding="")
def scramble_seed_for_philox(op: Op, seed: tf.Tensor) -> tuple[tf.Tensor, ...]:
    return *scramble_seed(op, seed), tf.constant(_PHILOX)


@rule("StatelessRandomGetAlg", finding="")
def choose_philox(op: Op) -> tf.Tensor:
    return tf.constant(_PHILOX)


@rule("StatelessRandomUniform", "StatelessRandomNormal", finding="random-rewritten")
def draw_from_seed(op: Op, shape: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    draw = uniform_from_bits if op.type == "StatelessRandomUniform" else normal_from_bits
    return draw(op, shape, *scramble_seed_for_philox(op, seed))
