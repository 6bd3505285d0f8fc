"""Truncated normal draws that equal the plain kernel's.

That kernel fills its result in small groups. Each has its own stretch of the Philox stream, and
keeps the first normal numbers there that lie within two deviations.
"""

from __future__ import annotations

import math

import tensorflow as tf

from keras_xla_guard._rewrite.registry import Op, rule
from keras_xla_guard._rewrite.rules._philox import blocks_at, join, require_philox, unsigned
from keras_xla_guard._rewrite.rules.random import scramble_seed_for_philox
from keras_xla_guard._rewrite.templates import Declined, require

_CUTOFF = 2.0
# Philox blocks, of four words each, that the plain kernel sets aside for one result.
_BLOCKS_RESERVED = 64
# For each precision: the results in a group; the blocks drawn for it, too few for under one group
# in 10**9; and how near the cutoff XLA's rounding could put a candidate on the other side.
_PLANS = {tf.float32: (4, 3, 6e-7), tf.float64: (2, 5, 1e-14)}
# In a larger draw, some candidate would be that near in too many steps.
_LARGEST_DRAW = 2**20


def _low_bits(x: tf.Tensor, count: int) -> tf.Tensor:
    return tf.bitwise.bitwise_and(x, unsigned(2**count - 1, tf.uint32))


def _normals(words: list[tf.Tensor], dtype: tf.DType) -> list[tf.Tensor]:
    if dtype == tf.float64:
        bits = [join(_low_bits(words[at], 20), words[at + 1]) for at in (0, 2)]
        uniform = [tf.cast(each, dtype) * 2.0**-52 for each in bits]
    else:
        bits = [tf.cast(_low_bits(word, 23), tf.int32) for word in words]
        uniform = [tf.cast(each, dtype) * 2.0**-23 for each in bits]
    normals = []
    for first, second in zip(uniform[0::2], uniform[1::2], strict=True):
        radius = tf.sqrt(-2 * tf.math.log(tf.maximum(first, 1e-7)))
        # The plain kernel takes this product in float64, and here its last bit matters.
        angle = tf.cast(tf.cast(second, tf.float64) * (2 * math.pi), dtype)
        normals += [tf.sin(angle) * radius, tf.cos(angle) * radius]
    return normals


@rule("StatelessTruncatedNormalV2", finding="random-rewritten")
def keep_first_candidates(
    op: Op, shape: tf.Tensor, key: tf.Tensor, counter: tf.Tensor, algorithm: tf.Tensor
) -> tf.Tensor:
    require_philox(algorithm)
    known = tf.get_static_value(shape)
    if known is not None and math.prod(known.tolist()) > _LARGEST_DRAW:
        raise Declined(f"it draws more than {_LARGEST_DRAW:,} numbers")
    require(tf.reduce_prod(tf.cast(shape, tf.int64)) <= _LARGEST_DRAW)
    wide = tf.float64 if op.attr("dtype") == tf.float64 else tf.float32
    group, blocks, doubt = _PLANS[wide]
    count = tf.cast(tf.reduce_prod(shape), tf.int32)
    groups = (count + group - 1) // group
    skips = tf.range(groups) * (group * _BLOCKS_RESERVED) + tf.range(blocks)[:, None]
    normals = _normals(blocks_at(key, counter, skips), wide)
    # A column for each group, with its candidates in the order of the stream.
    candidates = tf.reshape(tf.stack(normals, 1), [blocks * len(normals), groups])
    is_inside = tf.abs(candidates) < _CUTOFF
    earlier = tf.cumsum(tf.cast(is_inside, tf.int32), exclusive=True)
    require(tf.reduce_sum(tf.cast(is_inside, tf.int32), 0) >= group)
    require((earlier >= group) | (tf.abs(tf.abs(candidates) - _CUTOFF) > doubt))
    is_chosen = is_inside & tf.equal(earlier, tf.range(group)[:, None, None])
    chosen = tf.reduce_sum(tf.where(is_chosen, candidates, tf.zeros([], wide)), 1)
    drawn = tf.reshape(tf.transpose(chosen), [-1])[:count]
    return tf.reshape(tf.cast(drawn, op.attr("dtype")), shape)


@rule("StatelessTruncatedNormal", finding="random-rewritten")
def truncate_from_seed(op: Op, shape: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    return keep_first_candidates(op, shape, *scramble_seed_for_philox(op, seed))
