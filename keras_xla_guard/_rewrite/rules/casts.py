"""Casts of values that do not fit, and casts that XLA would skip."""

from __future__ import annotations

import platform

import tensorflow as tf

from keras_xla_guard._rewrite.registry import Op, Site, rule
from keras_xla_guard._rewrite.rules._opaque import ones_where, rounded
from keras_xla_guard._rewrite.rules._shared import (
    computes_floats,
    computes_floats_on_a_cpu,
    computes_on_data,
)
from keras_xla_guard._rewrite.templates import require

# The least number that rounds to infinity in float16.
_FLOAT16_OVERFLOW = 65520.0


def _makes_integers_on_a_cpu(site: Site) -> bool:
    return site.node.dtypes[0].is_integer and computes_floats_on_a_cpu(site)


@rule("Cast", finding="", when=_makes_integers_on_a_cpu)
def overflow_as_a_cpu_does(op: Op, x: tf.Tensor) -> tf.Tensor:
    """XLA saturates. On x86, what does not fit into int32 or int64 becomes the lowest of them."""
    (result,), target = op.keep(x), op.attr("DstT")
    exact = x if x.dtype == tf.float64 else tf.cast(x, tf.float32)
    if target not in (tf.int32, tf.int64):
        # For these, a plain kernel saturates in its vector code and wraps in its scalar code.
        require((exact > target.min - 1.0) & (exact < target.max + 1.0))
    elif platform.machine().lower() in ("x86_64", "amd64"):
        return tf.where(tf.abs(exact) < -float(target.min), result, tf.constant(target.min, target))
    return result


def _makes_a_mask(site: Site) -> bool:
    node = site.node
    return node.inputs[0].dtype.is_bool and node.dtypes[0].is_floating and computes_on_data(site)


@rule("Cast", finding="", when=_makes_a_mask)
def select_one_or_zero(op: Op, condition: tf.Tensor) -> tf.Tensor:
    return ones_where(condition, op.attr("DstT"))


def _widens_floats(site: Site) -> bool:
    result = site.node.dtypes[0]
    return (
        computes_floats(site)
        and result.is_floating
        and result.size > site.node.inputs[0].dtype.size
    )


@rule("Cast", finding="", when=lambda s: _widens_floats(s) and s.node.inputs[0].node.op == "Cast")
def keep_the_round_trip(op: Op, x: tf.Tensor) -> list[tf.Tensor]:
    """A cast down and up again is there to round. In older releases XLA drops both."""
    return op.keep(rounded(x))


@rule("Cast", finding="", when=lambda s: _widens_floats(s) and s.node.inputs[0].dtype == tf.float16)
def overflow_as_float16_does(op: Op, x: tf.Tensor) -> tf.Tensor:
    """XLA may skip the rounding to float16, and so the overflow that loss scaling looks for."""
    (wide,) = op.keep(x)
    return tf.where(tf.abs(wide) >= _FLOAT16_OVERFLOW, wide * float("inf"), wide)
