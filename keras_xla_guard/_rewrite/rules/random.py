"""Random draws that equal the plain kernels'.

The Philox bits are the same in and out of XLA; what differs is the step from bits to numbers.
"""

from __future__ import annotations

import math

import tensorflow as tf

from keras_xla_guard._rewrite.registry import Op, rule
from keras_xla_guard._rewrite.rules._philox import (
    PHILOX,
    join,
    require_philox,
    stream_words,
    unsigned,
)
from keras_xla_guard._rewrite.templates import Declined, require

# The key with which TensorFlow scrambles a seed.
_SCRAMBLE_KEY = 0x02461E29_3EC8F720
# For each float type: the integer type of its size, its mantissa's bits, and the bits of 1.0.
_LAYOUTS = {
    tf.float16: (tf.uint16, 10, 0x3C00),
    tf.bfloat16: (tf.uint16, 7, 0x3F80),
    tf.float32: (tf.uint32, 23, 0x3F800000),
    tf.float64: (tf.uint64, 52, 0x3FF << 52),
}


def uniforms(
    op: Op, count: tf.Tensor, key: tf.Tensor, counter: tf.Tensor, dtype: tf.DType
) -> tf.Tensor:
    """The first `count` numbers in [0, 1) that a plain kernel makes of a stream."""
    if dtype not in _LAYOUTS:
        raise Declined(f"it draws {dtype.name}")
    integer, mantissa, one = _LAYOUTS[dtype]
    if dtype == tf.float64:
        pairs = tf.reshape(stream_words(op, 2 * count, key, counter), [-1, 2])
        bits = join(pairs[:, 0], pairs[:, 1])
    else:
        bits = tf.cast(stream_words(op, count, key, counter), integer)
    fraction = tf.bitwise.bitwise_and(bits, unsigned(2**mantissa - 1, integer))
    return tf.bitcast(tf.bitwise.bitwise_or(fraction, unsigned(one, integer)), dtype) - 1


def box_muller(uniform: tf.Tensor) -> tf.Tensor:
    """Normal numbers, two from each two uniform ones."""
    pairs = tf.reshape(uniform, [-1, 2])
    radius = tf.sqrt(-2 * tf.math.log(tf.maximum(pairs[:, 0], 1e-7)))
    angle = 2 * math.pi * pairs[:, 1]
    return tf.reshape(tf.stack([tf.sin(angle) * radius, tf.cos(angle) * radius], 1), [-1])


def _elements(shape: tf.Tensor) -> tf.Tensor:
    known = tf.get_static_value(shape)
    return tf.cast(tf.reduce_prod(shape) if known is None else math.prod(known.tolist()), tf.int32)


@rule("StatelessRandomUniformV2", finding="random-rewritten")
def uniform_from_bits(
    op: Op, shape: tf.Tensor, key: tf.Tensor, counter: tf.Tensor, algorithm: tf.Tensor
) -> tf.Tensor:
    require_philox(algorithm)
    return tf.reshape(uniforms(op, _elements(shape), key, counter, op.attr("dtype")), shape)


@rule("StatelessRandomNormalV2", finding="random-rewritten")
def normal_from_bits(
    op: Op, shape: tf.Tensor, key: tf.Tensor, counter: tf.Tensor, algorithm: tf.Tensor
) -> tf.Tensor:
    require_philox(algorithm)
    dtype, count = op.attr("dtype"), _elements(shape)
    wide = tf.float64 if dtype == tf.float64 else tf.float32
    normal = box_muller(uniforms(op, count + count % 2, key, counter, wide))
    return tf.reshape(tf.cast(normal[:count], dtype), shape)


def _integers(
    op: Op, shape: tf.Tensor, key: tf.Tensor, counter: tf.Tensor, dtype: tf.DType
) -> tf.Tensor:
    if dtype.size == 4:
        return tf.reshape(stream_words(op, _elements(shape), key, counter), shape)
    pairs = tf.reshape(stream_words(op, 2 * _elements(shape), key, counter), [-1, 2])
    return tf.reshape(join(pairs[:, 1], pairs[:, 0]), shape)


@rule("StatelessRandomUniformFullIntV2", finding="random-rewritten")
def any_integer_from_bits(
    op: Op, shape: tf.Tensor, key: tf.Tensor, counter: tf.Tensor, algorithm: tf.Tensor
) -> tf.Tensor:
    require_philox(algorithm)
    return tf.bitcast(_integers(op, shape, key, counter, op.attr("dtype")), op.attr("dtype"))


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
    bits = _integers(op, shape, key, counter, low.dtype)
    return low + tf.bitcast(bits % tf.bitcast(high - low, bits.dtype), low.dtype)


@rule("StatelessRandomGetKeyCounter", finding="")
def scramble_seed(op: Op, seed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    counter = tf.bitcast(tf.cast(seed, tf.int64), tf.uint64)
    mixed = stream_words(op, tf.constant(4), unsigned(_SCRAMBLE_KEY)[None], counter)
    words = join(mixed[1::2], mixed[0::2])
    return words[:1], tf.stack([unsigned(0), words[1]])


@rule("StatelessRandomGetKeyCounterAlg", finding="")
def scramble_seed_for_philox(op: Op, seed: tf.Tensor) -> tuple[tf.Tensor, ...]:
    return *scramble_seed(op, seed), tf.constant(PHILOX)


@rule("StatelessRandomGetAlg", finding="")
def choose_philox(op: Op) -> tf.Tensor:
    return tf.constant(PHILOX)


@rule("StatelessRandomUniform", "StatelessRandomNormal", finding="random-rewritten")
def draw_from_seed(op: Op, shape: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    draw = uniform_from_bits if op.type == "StatelessRandomUniform" else normal_from_bits
    return draw(op, shape, *scramble_seed_for_philox(op, seed))
