"""Reductions over sorted segments, as the unsorted ones that XLA has."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from keras_xla_guard._rewrite.registry import Op, computed_by, require_rank, rule
from keras_xla_guard._rewrite.rules._shared import checked_size, dimensions, rows_that_fit, widened
from keras_xla_guard._rewrite.rules.input_checks import in_range
from keras_xla_guard._rewrite.templates import Declined, require

_SPARSE = [f"SparseSegment{kind}" for kind in ("Sum", "Mean", "SqrtN")]


def _segment_count(*inputs: tf.Tensor) -> tf.Tensor:
    """One more than the last of the ids, which are the op's last input."""
    ids = tf.cast(tf.reshape(inputs[-1], [-1]), tf.int32)
    return tf.maximum(tf.reduce_sum(ids[-1:] + 1), 0)


def _require_sorted(ids: tf.Tensor, rows: Any, count: Any) -> None:
    require(tf.equal(tf.size(ids), rows))
    require(in_range(ids, count))
    require(ids[1:] >= ids[:-1])


def _lengths(ids: tf.Tensor, count: Any, data: tf.Tensor) -> tf.Tensor:
    """The number of rows in each segment, shaped to broadcast over `data`."""
    lengths = tf.math.unsorted_segment_sum(tf.ones_like(ids, tf.int32), ids, count)
    return tf.reshape(lengths, [count] + [1] * (require_rank(data) - 1))


def _normalised(op: Op, sums: tf.Tensor, ids: tf.Tensor, count: Any) -> tf.Tensor:
    if "Sum" in op.type:
        return sums
    lengths = tf.cast(tf.maximum(_lengths(ids, count, sums), 1), sums.dtype)
    if sums.dtype.is_integer:
        return tf.truncatediv(sums, lengths)
    return sums / (tf.sqrt(lengths) if "SqrtN" in op.type else lengths)


def _extremes(op: Op, data: tf.Tensor, ids: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    is_max = op.type == "SegmentMax"
    reduce = tf.math.unsorted_segment_max if is_max else tf.math.unsorted_segment_min
    is_filled = _lengths(ids, count, data) > 0
    if op.device_type == "GPU":
        # What a GPU puts in an empty segment depends on which of its kernels runs.
        require(ids[:1] <= 0)
        require(ids[1:] - ids[:-1] <= 1)
    result = tf.where(is_filled, reduce(data, ids, count), tf.zeros([], data.dtype))
    if data.dtype.is_floating:
        # Plain's result for a NaN depends on its place, and XLA's starts from a finite number.
        require(~tf.math.is_nan(data))
        require(result > data.dtype.min if is_max else result < data.dtype.max)
    return result


@rule(
    *(f"Segment{kind}" for kind in ("Sum", "Mean", "Max", "Min", "Prod")),
    sizes=computed_by(_segment_count),
)
def reduce_as_unsorted(op: Op, data: tf.Tensor, ids: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    if not (data.dtype.is_floating or data.dtype in (tf.int32, tf.int64)):
        raise Declined(f"it reduces {data.dtype.name}")
    _require_sorted(ids, tf.shape(data)[0], count)
    wide = widened(data)
    if op.type in ("SegmentMax", "SegmentMin"):
        result = _extremes(op, wide, ids, count)
    elif op.type == "SegmentProd":
        result = tf.math.unsorted_segment_prod(wide, ids, count)
    else:
        result = _normalised(op, tf.math.unsorted_segment_sum(wide, ids, count), ids, count)
    return tf.cast(result, data.dtype)


def _sum_rows(data: tf.Tensor, sources: tf.Tensor, targets: tf.Tensor, count: Any) -> tf.Tensor:
    """Adds each source row of `data` to its target, among `count` rows of zeros."""
    rows, *row_shape = dimensions(data)
    require(tf.equal(tf.size(sources), tf.size(targets)))
    require(in_range(sources, rows))
    require(in_range(targets, count))
    kept = rows_that_fit(dimensions(tf.reshape(sources, [-1]))[0], *row_shape)
    picked = widened(tf.gather(data, sources[:kept]))
    return tf.math.unsorted_segment_sum(picked, targets[:kept], count)


@rule(*_SPARSE, sizes=computed_by(_segment_count))
@rule(*(f"{name}WithNumSegments" for name in _SPARSE))
def reduce_gathered_rows(
    op: Op, data: tf.Tensor, indices: tf.Tensor, ids: tf.Tensor, count: tf.Tensor
) -> tf.Tensor:
    if not data.dtype.is_floating:
        raise Declined(f"it reduces {data.dtype.name}")
    count = checked_size(count)
    _require_sorted(ids, tf.size(indices), count)
    return tf.cast(_normalised(op, _sum_rows(data, indices, ids, count), ids, count), data.dtype)


@rule(*(f"{name}Grad" for name in _SPARSE))
def return_to_gathered_rows(
    op: Op, grad: tf.Tensor, indices: tf.Tensor, ids: tf.Tensor, rows: tf.Tensor
) -> tf.Tensor:
    shares = _normalised(op, widened(grad), ids, dimensions(grad)[0])
    return tf.cast(_sum_rows(shares, ids, indices, checked_size(rows)), grad.dtype)
