"""Fake quantization, in the plain kernels' order of operations: a rounding decides the step."""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from keras_xla_guard._rewrite.registry import Op, rule
from keras_xla_guard._rewrite.rules._opaque import ones_where, opaque, true_divisor
from keras_xla_guard._rewrite.rules._shared import computes_floats, round_half_away
from keras_xla_guard._rewrite.templates import require

_FAKE = [f"FakeQuantWithMinMax{kind}" for kind in ("Args", "Vars", "VarsPerChannel")]


class _Grid(NamedTuple):
    """The range, moved so that zero is on it."""

    low: tf.Tensor
    high: tf.Tensor
    step: tf.Tensor
    steps_per_unit: tf.Tensor
    # A range from 0 to 0 gives zeros, and lets the gradient through.
    is_unset: tf.Tensor


def _divided(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return opaque(x / true_divisor(x, y))


def _grid(op: Op, bounds: tuple[tf.Tensor, ...]) -> _Grid:
    low, high = bounds or (tf.constant(op.attr("min")), tf.constant(op.attr("max")))
    first, last = float(op.attr("narrow_range")), 2.0 ** op.attr("num_bits") - 1
    width, count = high - low, tf.constant(last - first)
    step, is_unset = _divided(width, count), tf.equal(low, 0) & tf.equal(high, 0)
    steps_per_unit = _divided(count, width)
    require(is_unset | ((step > 0) & tf.math.is_finite(step) & tf.math.is_finite(steps_per_unit)))
    zero = round_half_away(tf.clip_by_value(first - _divided(low, step), first, last))
    ends = (opaque((end - zero) * step) for end in (first, last))
    return _Grid(*ends, step, steps_per_unit, is_unset)  # type: ignore[call-arg]


@rule(*_FAKE, finding="", when=computes_floats)
def round_to_the_grid(op: Op, x: tf.Tensor, *bounds: tf.Tensor) -> tf.Tensor:
    grid = _grid(op, bounds)
    zero = tf.floor(opaque(-grid.low * grid.steps_per_unit) + 0.5)
    inside = tf.where(x > grid.high, grid.high, tf.where(x < grid.low, grid.low, x)) - grid.low
    if op.type == "FakeQuantWithMinMaxVars":
        steps = _divided(inside, grid.step)
    else:
        steps = opaque(inside * grid.steps_per_unit)
    return tf.where(grid.is_unset, 0.0, tf.floor(opaque(steps - zero) + 0.5) * grid.step)


@rule(*(f"{name}Gradient" for name in _FAKE), finding="", when=computes_floats)
def pass_within_the_range(
    op: Op, grad: tf.Tensor, x: tf.Tensor, *bounds: tf.Tensor
) -> list[tf.Tensor]:
    grid = _grid(op, bounds)
    within = grad * ones_where(grid.is_unset | ((x >= grid.low) & (x <= grid.high)), grad.dtype)
    axes = tf.range(tf.rank(x) - int("PerChannel" in op.type))
    beyond = (
        tf.where(grid.is_unset, 0.0, tf.reduce_sum(grad * ones_where(side, grad.dtype), axes))
        for side in ((x < grid.low, x > grid.high) if bounds else ())
    )
    return [within, *beyond]


@rule(
    *(f"QuantizeAndDequantizeV{version}" for version in (2, 3, 4)), finding="", when=computes_floats
)
def only_in_a_proper_range(
    op: Op, x: tf.Tensor, low: tf.Tensor, high: tf.Tensor, *bits: tf.Tensor
) -> list[tf.Tensor]:
    require(tf.math.is_finite(x))
    if op.attr("range_given"):
        require((low <= high) & (high > 0) & tf.math.is_finite(high - low))
    return op.keep(x, low, high, *bits)
