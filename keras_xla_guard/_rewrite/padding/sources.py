"""The ops whose result has a size that depends on the data, computed at its largest size."""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._rewrite.padding.walk import SOURCES, At, fill_padding, handles
from keras_xla_guard._rewrite.templates import Declined, require

# Each part is padded to the size of the whole, so the work grows with their number.
_MOST_PARTITIONS = 16


def true_positions(mask: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Where a vector is true, and how often. The padding repeats the first position, so that
    the input checks downstream pass or fail just as they do without it."""
    ones = tf.cast(mask, tf.int32)
    positions = tf.math.top_k(ones, tf.size(ones)).indices
    count = tf.reduce_sum(ones)
    return tf.where(tf.range(tf.size(ones)) < count, positions, positions[:1]), count


@handles("Where", SOURCES)
def where(at: At) -> None:
    if at.rank(0) == 0:
        raise Declined("the mask is a scalar")
    at.fill_padding(0)
    indices, count = at.call(_where, at.inputs)
    at.replace(indices)
    at.mark_padded(count)


def _where(mask: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    # A cast to bool would drop the imaginary part of a complex number.
    is_true = mask if mask.dtype.is_bool else tf.not_equal(mask, tf.zeros([], mask.dtype))
    positions, count = true_positions(tf.reshape(is_true, [-1]))
    coordinates = []
    for size in tf.unstack(tf.shape(mask))[:0:-1]:
        coordinates.append(positions % size)
        positions //= size
    return tf.cast(tf.stack([positions, *coordinates[::-1]], 1), tf.int64), count


@handles("Unique UniqueWithCounts", SOURCES)
def unique(at: At) -> None:
    if not at.inputs[0].dtype.is_integer:
        raise Declined("only integers are padded")
    rows = at.count(0)
    *results, count = at.call(_unique, [at.inputs[0], *filter(None, [rows])], at.node.dtypes[1])
    for port in range(len(at.node.dtypes)):
        at.replace(results[port], port)
        if port != 1:
            at.mark_padded(count, port)
    if rows is not None:
        at.mark_padded(rows, 1)


def _unique(dtype: tf.DType, x: tf.Tensor, rows: tf.Tensor | None = None) -> list[tf.Tensor]:
    if x.shape.rank != 1:
        require(tf.equal(tf.rank(x), 1))
    x = tf.reshape(x, [-1])
    size = tf.size(x)
    is_real = tf.range(size) < (size if rows is None else rows)
    x = tf.where(is_real, x, x[:1])
    # The sort is stable, so each run of equal values starts with the first to appear.
    ordered, order = tf.math.top_k(tf.cast(x, tf.int64), size)
    starts_run = tf.concat([[True], tf.not_equal(ordered[1:], ordered[:-1])], 0)
    place = tf.math.top_k(-order, size).indices
    run = tf.gather(tf.cumsum(tf.cast(starts_run, tf.int32)) - 1, place)
    first = tf.gather(tf.gather(order, true_positions(starts_run)[0]), run)
    is_first = tf.equal(first, tf.range(size)) & is_real
    positions, count = true_positions(is_first)
    index = tf.maximum(tf.gather(tf.cumsum(tf.cast(is_first, tf.int32)) - 1, first), 0)
    occurrences = tf.math.unsorted_segment_sum(tf.cast(is_real, dtype), index, size)
    return [tf.gather(x, positions), tf.cast(index, dtype), occurrences, count]


@handles("DynamicPartition", SOURCES)
def dynamic_partition(at: At) -> None:
    parts = at.attr("num_partitions")
    if parts > _MOST_PARTITIONS:
        raise Declined(f"it has more than {_MOST_PARTITIONS} parts")
    if at.rank(1) == 0:
        raise Declined("its partitions are a scalar")
    rows = [at.shared_count(0, 1)] if at.count(0) or at.count(1) else []
    results = at.call(_partition, at.inputs + rows, parts)
    for port in range(parts):
        at.replace(results[2 * port], port)
        at.mark_padded(results[2 * port + 1], port)


def _partition(
    parts: int, data: tf.Tensor, partitions: tf.Tensor, rows: tf.Tensor | None = None
) -> list[tf.Tensor]:
    rank = partitions.shape.rank
    require(tf.equal(tf.shape(data)[:rank], tf.shape(partitions)))
    is_valid = (partitions >= 0) & (partitions < parts)
    if rows is not None:
        is_valid, partitions = fill_padding(1, is_valid, rows), fill_padding(-1, partitions, rows)
    require(is_valid)
    data = tf.reshape(data, tf.concat([[tf.size(partitions)], tf.shape(data)[rank:]], 0))
    results = []
    for part in range(parts):
        positions, count = true_positions(tf.equal(tf.reshape(partitions, [-1]), part))
        results += [tf.gather(data, positions), count]
    return results
