"""Arithmetic ahead of a threshold, with one rounding for each op, as in the plain kernels."""

from __future__ import annotations

import functools

import tensorflow as tf

from keras_xla_guard._rewrite.registry import Op, Site, require_constant, rule
from keras_xla_guard._rewrite.rules._opaque import opaque, rounded, true_divisor
from keras_xla_guard._rewrite.rules._shared import widened
from keras_xla_guard._rewrite.rules.pooling import Windows
from keras_xla_guard._rewrite.thresholds import ARITHMETIC, short_axis


def _is_exact(site: Site) -> bool:
    return site.node.is_exact and site.obstacle is None


def _stored(x: tf.Tensor) -> tf.Tensor:
    """`x` as a plain kernel leaves it in memory, whatever XLA would fuse it with."""
    return rounded(x) if x.dtype.size < 4 else opaque(x)


def _quotient(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return opaque(x) / true_divisor(x, y)


def _total(terms: list[tf.Tensor]) -> tf.Tensor:
    return functools.reduce(lambda total, term: opaque(total + term), terms)


def _must_round_alone(site: Site) -> bool:
    """XLA joins constants that follow one another, which loses the last in `1 - p + 1e-8`."""
    node = site.node
    if node.is_as_written and node.dtypes[0].is_floating and site.obstacle is None:
        return node.is_exact or any(value in site.knowledge for value in node.inputs)
    return _is_exact(site)


@rule(*ARITHMETIC, finding="", when=_must_round_alone, comes_first=True)
def round_each_result(op: Op, *inputs: tf.Tensor) -> tf.Tensor:
    if op.type in ("Div", "RealDiv"):
        return _stored(_quotient(*inputs))
    if op.type == "DivNoNan":
        zero = tf.zeros([], inputs[0].dtype)
        return _stored(tf.where(tf.equal(inputs[1], 0), zero, _quotient(*inputs)))
    if op.type == "AddN":
        return _stored(_total(list(inputs)))
    if op.type == "SquaredDifference":
        return _stored(tf.square(_stored(inputs[0] - inputs[1])))
    return _stored(op.keep(*inputs)[0])


@rule("Cast", finding="", when=_is_exact, comes_first=True)
def round_to_the_new_type(op: Op, x: tf.Tensor) -> tf.Tensor:
    return rounded(op.keep(x)[0])


def _has_few_terms(site: Site) -> bool:
    return _is_exact(site) and short_axis(site.node) is not None


@rule("Sum", "Mean", finding="", when=_has_few_terms)
def add_from_left_to_right(op: Op, x: tf.Tensor, axes: tf.Tensor) -> tf.Tensor:
    (axis,) = tf.nest.flatten(require_constant(axes, "its axis"))
    terms = tf.unstack(widened(x), axis=axis)
    total = tf.expand_dims(_total(terms), axis) if op.attr("keep_dims") else _total(terms)
    count = tf.constant(len(terms), total.dtype)
    return _stored(tf.cast(_quotient(total, count) if op.type == "Mean" else total, x.dtype))


@rule("Mean", finding="", when=lambda site: _is_exact(site) and not _has_few_terms(site))
def add_and_then_divide(op: Op, x: tf.Tensor, axes: tf.Tensor) -> tf.Tensor:
    """XLA multiplies by 1 / n, so that its mean of 41 ones is below 1."""
    total = tf.reduce_sum(widened(x), axes, op.attr("keep_dims"))
    count = tf.size(x) // tf.maximum(tf.size(total), 1)
    return _stored(tf.cast(_quotient(total, tf.cast(count, total.dtype)), x.dtype))


@rule("AvgPool", "AvgPool3D", finding="", when=_is_exact, comes_first=True)
def add_the_window_and_then_divide(op: Op, x: tf.Tensor) -> tf.Tensor:
    windows = Windows(op.attr("ksize"), op.attr("strides"), op.attr("padding"), [])
    wide, shape = widened(x), tf.shape(x)
    reach = shape if windows.padding == "SAME" else shape - windows.sizes + 1
    pooled = -(-reach // windows.strides)
    margins, span = tf.stack(windows.margins(shape, pooled), 1), (pooled - 1) * windows.strides + 1

    def window_sums(terms: tf.Tensor) -> tf.Tensor:
        padded, offsets = tf.pad(terms, margins), windows.offsets()
        return _total([tf.strided_slice(padded, at, span + at, windows.strides) for at in offsets])

    return _stored(tf.cast(_quotient(window_sums(wide), window_sums(tf.ones_like(wide))), x.dtype))
