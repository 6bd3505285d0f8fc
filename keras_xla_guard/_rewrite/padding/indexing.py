"""Ops that gather from, scatter into or join padded values."""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._graph.ir import Value
from keras_xla_guard._rewrite.padding.walk import At, fill_padding, handles
from keras_xla_guard._rewrite.templates import require


@handles("GatherV2 ResourceGather GatherNd ResourceGatherNd")
def gather(at: At) -> None:
    at.only_padded(0, 1)
    rows, picks = at.count(0), at.count(1)
    is_nd = at.node.op.endswith("Nd")
    if at.attr("batch_dims", 0):
        at.mark_padded(at.shared_count(0, 1))
    elif at.node.op == "GatherV2" and at.constant(2) != 0 and at.constant(2) != -at.rank(0):
        at.only_padded(0)
        at.mark_padded(at.shared_count(0))
    elif is_nd and picks is not None and at.rank(1) < 2:
        raise at.refusal()
    else:
        if rows is not None:
            at.call(_require_real_rows, [at.inputs[1], rows, *filter(None, [picks])], is_nd)
        if picks is not None:
            at.mark_padded(picks)


def _require_real_rows(
    is_nd: bool, indices: tf.Tensor, rows: tf.Tensor, picks: tf.Tensor | None = None
) -> None:
    is_real = (indices[..., 0] if is_nd else indices) < tf.cast(rows, indices.dtype)
    require(is_real if picks is None else fill_padding(1, is_real, picks))


@handles("UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMax UnsortedSegmentMin")
def segment_reduction(at: At) -> None:
    picks = at.shared_count(0, 1) if at.count(0) or at.count(1) else None
    # A negative id drops its row.
    at.fill_padding(1, -1)
    rows = at.use_bound(2)
    if rows is not None:
        at.call(_require_real_rows, [at.inputs[1], rows, *filter(None, [picks])], False)
        at.mark_padded(rows)


@handles("ScatterNd")
def scatter(at: At) -> None:
    if at.count(0) or at.count(1):
        _add_nothing_for_padding(at, indices=0, updates=1, least_rank=2)
    rows = at.use_bound(2)
    if rows is not None:
        at.call(_require_real_rows, [at.inputs[0], rows, *filter(None, [at.count(0)])], True)
        at.mark_padded(rows)


@handles(
    """TensorScatterAdd TensorScatterSub ResourceScatterAdd ResourceScatterSub ResourceScatterNdAdd
    ResourceScatterNdSub"""
)
def scatter_add(at: At) -> None:
    at.only_padded(1, 2)
    is_nd = "Nd" in at.node.op or at.node.op.startswith("Tensor")
    _add_nothing_for_padding(at, indices=1, updates=2, least_rank=1 + is_nd)


def _add_nothing_for_padding(at: At, indices: int, updates: int, least_rank: int) -> None:
    if at.rank(indices) < least_rank:
        raise at.refusal()
    at.shared_count(indices, updates)
    at.fill_padding(indices)
    at.fill_padding(updates)


@handles("ConcatV2")
def concat(at: At) -> None:
    parts = range(len(at.inputs) - 1)
    rank = at.rank(next((part for part in parts if at.count(part)), 0))
    if at.constant(-1) % rank:
        at.mark_padded(at.shared_count(*parts))
        return
    counts = [at.count(part) or at.call(_rows, [at.inputs[part]]) for part in parts]
    joined, count = at.call(_join_rows, at.inputs[:-1] + counts)
    at.replace(joined)
    at.mark_padded(count)


def _rows(x: tf.Tensor) -> tf.Tensor:
    return tf.shape(x)[0]


def _join_rows(*parts_then_counts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    half = len(parts_then_counts) // 2
    parts, counts = parts_then_counts[:half], parts_then_counts[half:]
    joined, count = tf.concat(parts, 0), counts[0]
    position = tf.range(_rows(joined))
    taken = position
    # Step over the padding of each part in turn.
    for part, own, following in zip(parts, counts, counts[1:], strict=False):
        taken += tf.where(position >= count, _rows(part) - own, 0)
        count += following
    return tf.gather(joined, tf.where(position < count, taken, taken[:1])), count


@handles("DynamicStitch ParallelDynamicStitch")
def stitch(at: At) -> None:
    """Undoes a partition, so the result has the size of the whole, to which each part is padded."""
    parts = len(at.inputs) // 2
    if any(at.rank(part) != 1 for part in range(parts)):
        raise at.refusal()
    for part in range(parts):
        at.shared_count(part, parts + part)
        at.fill_padding(part, -1)
    counts: list[Value] = [at.shared_count(part) for part in range(parts)]
    at.replace(at.call(_stitch, at.inputs + counts))


def _stitch(*indices_data_counts: tf.Tensor) -> tf.Tensor:
    parts = len(indices_data_counts) // 3
    indices, data, counts = (indices_data_counts[n * parts : (n + 1) * parts] for n in range(3))
    size, places = tf.size(indices[0]), tf.concat(indices, 0)
    writes = tf.math.unsorted_segment_sum(tf.ones_like(places), places, size)
    require(tf.reduce_all(tf.equal(writes, 1)) & tf.equal(tf.add_n(list(counts)), size))
    rows = tf.math.unsorted_segment_sum(tf.range(tf.size(places)), places, size)
    return tf.gather(tf.concat(data, 0), rows)
