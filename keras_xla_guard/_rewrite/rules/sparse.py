"""Ops that combine a sparse tensor with a dense one, as gathers and scatters."""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._rewrite.registry import Op, require_rank, rule
from keras_xla_guard._rewrite.rules._shared import checked_size, dimensions, rows_that_fit, widened
from keras_xla_guard._rewrite.rules.input_checks import in_range
from keras_xla_guard._rewrite.templates import require


@rule("SparseTensorDenseMatMul")
def sum_scaled_rows(
    op: Op, indices: tf.Tensor, values: tf.Tensor, shape: tf.Tensor, dense: tf.Tensor
) -> tf.Tensor:
    """Each entry adds a multiple of a dense row to a row of the result. So does the gradient."""
    require(in_range(indices, shape))
    require(tf.equal(tf.size(values), tf.shape(indices)[0]))
    outer, inner = (1, 0) if op.attr("adjoint_a") else (0, 1)
    if op.attr("adjoint_a"):
        values = tf.math.conj(values)
    if op.attr("adjoint_b"):
        dense = tf.math.conj(tf.transpose(dense, [1, 0]))
    depth, width = dimensions(dense)
    require(tf.equal(shape[inner], tf.cast(depth, shape.dtype)))
    kept = rows_that_fit(dimensions(indices)[0], width)
    scaled = widened(tf.gather(dense, indices[:kept, inner])) * widened(values)[:kept, None]
    sums = tf.math.unsorted_segment_sum(scaled, indices[:kept, outer], checked_size(shape[outer]))
    return tf.cast(sums, dense.dtype)


def _flat_places(indices: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    """Where each row of `indices` points in a flattened tensor of `shape`."""
    require(tf.equal(tf.shape(indices)[1], tf.size(shape)))
    require(in_range(indices, shape))
    strides = tf.math.cumprod(tf.cast(shape, tf.int64), exclusive=True, reverse=True)
    return tf.reduce_sum(tf.cast(indices, tf.int64) * strides, 1)


@rule("SparseToDense")
def look_up_last_entry(
    op: Op, indices: tf.Tensor, shape: tf.Tensor, values: tf.Tensor, default: tf.Tensor
) -> tf.Tensor:
    """Of entries with one index the last wins, which a scatter of the values would not ensure."""
    if require_rank(indices) < 2:
        indices = tf.reshape(indices, [-1, 1])
    count, shape = tf.shape(indices)[0], checked_size(shape)
    require(tf.equal(tf.rank(values), 0) | tf.equal(tf.size(values), count))
    places = _flat_places(indices, shape)
    if op.attr("validate_indices"):
        require(places[1:] > places[:-1])
    size = tf.reduce_prod(tf.cast(shape, tf.int64))
    entries = tf.maximum(tf.math.unsorted_segment_max(tf.range(count) + 1, places, size), 0)
    table = tf.concat([tf.reshape(default, [1]), tf.broadcast_to(values, [count])], 0)
    return tf.reshape(tf.gather(table, entries), shape)


@rule("SparseTensorDenseAdd")
def scatter_onto_dense(
    op: Op, indices: tf.Tensor, values: tf.Tensor, shape: tf.Tensor, dense: tf.Tensor
) -> tf.Tensor:
    whole = tf.shape(dense, shape.dtype)
    require(tf.equal(shape, whole) & (tf.rank(dense) <= 5))
    places = _flat_places(indices, whole)[:, None]
    return tf.reshape(tf.tensor_scatter_nd_add(tf.reshape(dense, [-1]), places, values), whole)
