"""The Philox generator, whose bits every plain random kernel uses."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from keras_xla_guard._compat import xla_ops
from keras_xla_guard._rewrite.registry import Op, require_constant
from keras_xla_guard._rewrite.templates import Declined

PHILOX, _AUTO = 1, 3
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
# Fewer words than this take no time, however they are made.
_MANY_WORDS = 4096


def require_philox(algorithm: tf.Tensor) -> None:
    if require_constant(algorithm, "its algorithm") not in (PHILOX, _AUTO):
        raise Declined("it does not use the Philox algorithm")


def unsigned(number: int, dtype: tf.DType = tf.uint64) -> tf.Tensor:
    return tf.constant(np.array(number, dtype.as_numpy_dtype))


def join(high: tf.Tensor, low: tf.Tensor) -> tf.Tensor:
    shifted = tf.bitwise.left_shift(tf.cast(high, tf.uint64), unsigned(32))
    return tf.bitwise.bitwise_or(shifted, tf.cast(low, tf.uint64))


def blocks_at(key: tf.Tensor, counter: tf.Tensor, skips: tf.Tensor) -> list[tf.Tensor]:
    """The four words of the block that lies each of `skips` further along the stream."""
    width, xor = unsigned(32), tf.bitwise.bitwise_xor
    multipliers = [unsigned(each) for each in _MULTIPLIERS]
    key_steps = [unsigned(each, tf.uint32) for each in _KEY_STEPS]

    def halves(x: tf.Tensor) -> list[tf.Tensor]:
        return [tf.cast(x, tf.uint32), tf.cast(tf.bitwise.right_shift(x, width), tf.uint32)]

    low = counter[0] + tf.cast(skips, tf.uint64)
    high = counter[1] + tf.cast(low < counter[0], tf.uint64)
    words, keys = halves(low) + halves(high), halves(key[0])
    for _ in range(10):
        low0, high0 = halves(tf.cast(words[0], tf.uint64) * multipliers[0])
        low2, high2 = halves(tf.cast(words[2], tf.uint64) * multipliers[1])
        words = [xor(xor(high2, words[1]), keys[0]), low2, xor(xor(high0, words[3]), keys[1]), low0]
        keys = [each + step for each, step in zip(keys, key_steps, strict=True)]
    return words


def stream_words(op: Op, count: tf.Tensor, key: tf.Tensor, counter: tf.Tensor) -> tf.Tensor:
    """The first `count` words of a stream."""
    known = tf.get_static_value(count)
    if op.device_type != "CPU" or (known is not None and known < _MANY_WORDS):
        return tf.raw_ops.StatelessRandomUniformFullIntV2(
            shape=[count], key=key, counter=counter, alg=PHILOX, dtype=tf.uint32
        )
    # On a CPU, XLA runs the generator once for each of its results. A complex number is a single
    # result with room for all four words, and no arithmetic ever touches its bits.
    words = blocks_at(key, counter, tf.range((count + 3) // 4))
    pairs = [tf.bitcast(join(words[at + 1], words[at]), tf.float64) for at in (0, 2)]
    blocks = xla_ops.barrier(tf.complex(*pairs))
    parts = tf.stack([tf.math.real(blocks), tf.math.imag(blocks)], 1)
    return tf.reshape(tf.bitcast(parts, tf.uint32), [-1])[:count]
