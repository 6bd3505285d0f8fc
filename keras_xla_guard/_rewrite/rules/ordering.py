"""Ops that compare floats, where XLA ranks NaN, infinity or minus zero unlike the plain kernels."""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._rewrite.registry import Op, Site, rule
from keras_xla_guard._rewrite.rules._shared import computes_floats, computes_on_data
from keras_xla_guard._rewrite.templates import require


def _takes_floats(site: Site) -> bool:
    return site.obstacle is None and site.node.inputs[0].dtype.is_floating


@rule("ArgMax", "ArgMin", finding="", when=_takes_floats)
def skip_nan(op: Op, x: tf.Tensor, axis: tf.Tensor) -> list[tf.Tensor]:
    """The plain kernel starts from the lowest finite number, and NaN never beats it."""
    worst = tf.constant(x.dtype.min if op.type == "ArgMax" else x.dtype.max, x.dtype)
    is_better = x > worst if op.type == "ArgMax" else x < worst
    return op.keep(tf.where(is_better, x, worst), axis)


@rule("Max", "Min", finding="", when=_takes_floats)
def pass_nan_on(op: Op, x: tf.Tensor, axes: tf.Tensor) -> tf.Tensor:
    has_nan = tf.reduce_any(tf.math.is_nan(x), axes, op.attr("keep_dims"))
    return tf.where(has_nan, tf.cast(float("nan"), x.dtype), op.keep(x, axes)[0])


@rule("TopKV2", finding="", when=_takes_floats)
def rank_both_zeros_alike(op: Op, x: tf.Tensor, k: tf.Tensor) -> list[tf.Tensor]:
    # Where the plain sort puts NaN depends on its algorithm.
    require(~tf.math.is_nan(x))
    return op.keep(tf.where(tf.equal(x, 0), tf.zeros_like(x), x), k)


@rule("InTopKV2", finding="", when=_takes_floats)
def only_among_finite_scores(
    op: Op, scores: tf.Tensor, targets: tf.Tensor, k: tf.Tensor
) -> tf.Tensor:
    is_a_class = (targets >= 0) & (targets < tf.shape(scores, targets.dtype)[1])
    return op.keep(scores, targets, k)[0] & is_a_class & tf.reduce_all(tf.math.is_finite(scores), 1)


@rule("Bucketize", finding="", when=lambda site: _takes_floats(site) and site.device_type == "CPU")
def nan_in_the_last_bucket(op: Op, x: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.math.is_nan(x), len(op.attr("boundaries")), op.keep(x)[0])


@rule("Maximum", "Minimum", finding="", when=computes_floats)
def pass_either_nan_on(op: Op, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """XLA's maximum drops a NaN in one operand, and is free to swap the two."""
    loses = x < y if op.type == "Maximum" else x > y
    return tf.where(loses | tf.math.is_nan(y), y, x)


@rule("LowerBound", "UpperBound", finding="", when=computes_on_data)
def search_only_sorted_rows(op: Op, rows: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """XLA counts the smaller elements, where the plain kernel bisects."""
    require(tf.equal(rows, rows))
    require(rows[:, :-1] <= rows[:, 1:])
    (places,) = op.keep(rows, values)
    if op.type == "LowerBound":
        return places
    return tf.where(tf.equal(values, values), places, tf.shape(rows, places.dtype)[1])
