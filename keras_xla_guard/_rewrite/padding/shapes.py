"""Ops that measure a padded value, or that build a tensor from such a measure."""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._graph.evaluate import static_value
from keras_xla_guard._graph.ir import Value
from keras_xla_guard._rewrite.padding.rowwise import takes_every_row
from keras_xla_guard._rewrite.padding.walk import At, handles
from keras_xla_guard._rewrite.templates import Declined, require


@handles("Shape ShapeN Size")
def measure(at: At) -> None:
    for port, bound in enumerate(at.on_bounds()):
        count = at.count(port)
        if count is None:
            at.replace(bound, port)
            continue
        true_size = _true_size if at.node.op == "Size" else _true_shape
        at.replace(at.call(true_size, [at.inputs[port], count], bound.dtype), port)
        at.walk.bounds[Value(at.node, port)] = bound


def _true_shape(dtype: tf.DType, padded: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    return tf.concat([[tf.cast(count, dtype)], tf.shape(padded, dtype)[1:]], 0)


def _true_size(dtype: tf.DType, padded: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    return tf.reduce_prod(_true_shape(dtype, padded, count))


@handles("BroadcastGradientArgs ConcatOffset")
def axes_and_offsets(at: At) -> None:
    """The forward op was accepted, so the axes that it broadcast are those of the bounds."""
    if at.node.op == "ConcatOffset" and at.constant(0) == 0:
        raise at.refusal()
    for port, value in enumerate(at.on_bounds()):
        at.replace(value, port)


@handles("Reshape")
def reshape(at: At) -> None:
    count, rows = at.count(0), at.use_bound(1)
    if at.inputs[0] in at.walk.unsettled:
        if rows is not None:
            at.mark_padded(rows)
    elif count is not None:
        if rows is None and not _leaves_rows_open(at.node.source.inputs[1]):
            raise Declined("Reshape gives it a fixed size again")
        reshaped = at.on_bounds()[0]
        at.replace(reshaped)
        values = [at.inputs[0], count, reshaped, *filter(None, [rows])]
        at.mark_padded(at.call(_reshaped_count, values))
    elif rows is not None:
        raise at.refusal()


def _leaves_rows_open(shape: Value) -> bool:
    while shape.node.op in ("Pack", "ConcatV2", "Cast"):
        shape = shape.node.inputs[0]
    content = static_value(shape)
    return content is not None and content.size > 0 and content.flat[0] == -1


def _reshaped_count(
    padded: tf.Tensor, count: tf.Tensor, reshaped: tf.Tensor, rows: tf.Tensor | None = None
) -> tf.Tensor:
    elements = _true_size(tf.int64, padded, count)
    row = tf.reduce_prod(tf.shape(reshaped, tf.int64)[1:])
    new_count = elements // tf.maximum(row, 1) if rows is None else tf.cast(rows, tf.int64)
    require(tf.equal(new_count * row, elements) & (row > 0))
    return tf.cast(new_count, tf.int32)


@handles("EnsureShape")
def ensure_shape(at: At) -> None:
    shape = at.attr("shape")
    if shape.rank and shape[0] is not None:
        raise Declined("EnsureShape gives it a fixed size again")
    at.mark_padded(at.shared_count(0))


@handles(
    """Fill StatelessRandomUniformV2 StatelessRandomNormalV2 StatelessRandomUniformIntV2
    StatelessTruncatedNormalV2"""
)
def filled(at: At) -> None:
    """The first numbers of a draw do not depend on how many follow."""
    rows = at.use_bound(0)
    at.only_padded()
    if rows is not None:
        at.mark_padded(rows)


@handles("Range")
def counting(at: At) -> None:
    if at.constant(2) != 1:
        raise at.refusal()
    if not at.follows_the_count(0) and not at.follows_the_count(1):
        at.only_padded()
        return
    ends = at.inputs[:2]
    numbers, count = at.call(_count_from, ends + [at.walk.bounds.get(end, end) for end in ends])
    at.replace(numbers)
    at.mark_padded(count)


def _count_from(
    start: tf.Tensor, limit: tf.Tensor, start_bound: tf.Tensor, limit_bound: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    steps = tf.range(limit_bound - start_bound)
    require((limit >= start) & (limit - start <= limit_bound - start_bound))
    return start + tf.where(steps < limit - start, steps, steps[:1]), tf.cast(
        limit - start, "int32"
    )


@handles("BroadcastTo")
def broadcast_to(at: At) -> None:
    count, rows = at.count(0), at.use_bound(1)
    if rows is not None:
        values = [at.inputs[0], at.inputs[1], rows, *filter(None, [count])]
        at.call(_require_rows_to_line_up, values)
        at.mark_padded(rows)
    elif count is not None:
        raise at.refusal()


def _require_rows_to_line_up(
    x: tf.Tensor, shape: tf.Tensor, rows: tf.Tensor, count: tf.Tensor | None = None
) -> None:
    spans_rows = tf.equal(tf.rank(x), tf.size(shape))
    if count is None:
        require(~spans_rows | tf.equal(tf.reduce_prod(tf.shape(x)[:1]), 1))
    else:
        require(spans_rows & tf.equal(count, rows))


@handles("Tile")
def tile(at: At) -> None:
    count = at.count(0)
    rows = at.use_bound(1, may_lead=count is None)
    if count is not None:
        at.call(_require_leading_one, [at.inputs[1]], False)
        at.mark_padded(count)
    elif rows is not None:
        at.call(_require_leading_one, [at.inputs[0]], True)
        at.mark_padded(rows)


def _require_leading_one(of_shape: bool, x: tf.Tensor) -> None:
    require(tf.equal((tf.shape(x) if of_shape else x)[0], 1))


@handles("Slice")
def slice_of_columns(at: At) -> None:
    count = at.shared_count(0)
    at.use_bound(1, may_lead=False)
    rows = at.use_bound(2)
    if rows is None and at.constant(2)[0] != -1:
        raise at.refusal()
    at.call(_require_every_row, [at.inputs[1], rows or count, count])
    at.mark_padded(count)


def _require_every_row(begin: tf.Tensor, rows: tf.Tensor, count: tf.Tensor) -> None:
    require(tf.equal(begin[0], 0) & tf.equal(rows, count))


@handles("StridedSliceGrad")
def gradient_of_columns(at: At) -> None:
    rank = at.inputs[0].shape.num_elements()
    if rank is None or not takes_every_row(at, 3, rank) or at.use_bound(0) is None:
        raise at.refusal()
    at.only_padded(4)
    at.mark_padded(at.shared_count(4))
