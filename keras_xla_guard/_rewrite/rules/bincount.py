"""Counts of integers, as segment sums."""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._rewrite.registry import Op, require_rank, rule
from keras_xla_guard._rewrite.rules._shared import checked_size
from keras_xla_guard._rewrite.templates import require


def _weights_fit(op: Op, values: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    if op.type == "Bincount":
        return tf.equal(tf.size(weights), tf.size(values))
    if require_rank(weights) != require_rank(values):
        return tf.constant(False)
    return tf.reduce_all(tf.equal(tf.shape(weights), tf.shape(values)))


@rule("Bincount", "DenseBincount")
def sum_into_bins(op: Op, values: tf.Tensor, size: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """A value past the last bin is dropped, and a negative one is an error."""
    require(values >= 0)
    require(tf.equal(tf.size(weights), 0) | _weights_fit(op, values, weights))
    size, bins = tf.cast(checked_size(size), tf.int64), tf.cast(values, tf.int64)
    shape, is_kept = [size], bins < size
    if op.type == "DenseBincount" and require_rank(values) == 2:
        shape = [tf.shape(values, tf.int64)[0], size]
        bins += tf.range(shape[0])[:, None] * size
    # Dropped values go to a spare bin, since XLA cannot scatter into an empty tensor.
    spare = tf.reduce_prod(shape)
    bins = tf.reshape(tf.where(is_kept, bins, spare), [-1])
    ones = tf.ones_like(bins, tf.int32)
    if op.attr("binary_output", False):
        sums = tf.minimum(tf.math.unsorted_segment_sum(ones, bins, spare + 1), 1)
    else:
        # Empty weights stand for ones, and the trace may not know whether they are empty.
        amounts = tf.concat([tf.reshape(weights, [-1]), tf.cast(ones, weights.dtype)], 0)
        sums = tf.math.unsorted_segment_sum(amounts[: tf.size(bins)], bins, spare + 1)
    return tf.reshape(tf.cast(sums[:-1], weights.dtype), shape)
