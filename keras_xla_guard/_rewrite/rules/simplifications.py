"""Arithmetic that XLA would simplify or fuse into something that plain does not compute."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from keras_xla_guard._graph.evaluate import static_value
from keras_xla_guard._graph.ir import Value
from keras_xla_guard._rewrite.registry import Op, Site, rule
from keras_xla_guard._rewrite.rules._opaque import PRODUCTS, is_made_by, opaque
from keras_xla_guard._rewrite.rules._plain import plain_result
from keras_xla_guard._rewrite.rules._shared import computes_floats, computes_on_data

_ROOTS = ("Sqrt", "Rsqrt")
# XLA takes these to be never negative, though they may be NaN or an integer that has wrapped.
_MAGNITUDES = ("Abs", "Mul", "Square")
# For an op, the producers of its first input that XLA would cancel it against.
_CANCELS = {
    "Log": _ROOTS,
    "Square": _ROOTS,
    "Sqrt": _MAGNITUDES,
    "Abs": _MAGNITUDES,
    **dict.fromkeys(("Greater", "GreaterEqual", "Less", "LessEqual"), _MAGNITUDES),
}


def _constant(site: Site, value: Value) -> float | None:
    """The number that fills `value`, if it is a constant with only one."""
    content = static_value(value) if value in site.knowledge else None
    distinct = [] if content is None else np.unique(content.astype(np.float64))
    return float(distinct[0]) if len(distinct) == 1 else None


def _root_exponent(site: Site) -> float | None:
    exponent = site.node.inputs[1]
    is_scalar = computes_floats(site) and exponent.shape.rank == 0
    return value if is_scalar and (value := _constant(site, exponent)) in (0.5, -0.5) else None


@rule("Pow", finding="", when=_root_exponent)
def take_the_root(op: Op, x: tf.Tensor, exponent: tf.Tensor) -> tf.Tensor:
    """Grappler does so in plain, and a root differs from a power at minus zero and infinity."""
    return opaque(tf.sqrt(opaque(x)) if op.facts == 0.5 else tf.math.rsqrt(x))


@rule("Exp", "Pow", finding="", when=computes_floats)
def keep_the_power(op: Op, *inputs: tf.Tensor) -> tf.Tensor:
    """XLA would make x of log(exp(x)), and exp(x + y) of exp(x) * exp(y), hiding an overflow."""
    return opaque(op.keep(*inputs)[0])


def _would_cancel(site: Site) -> bool:
    x = site.node.inputs[0]
    is_real = x.dtype.is_floating or x.dtype.is_integer
    return is_real and computes_on_data(site) and is_made_by(x, _CANCELS[site.node.op])


@rule(*_CANCELS, finding="", when=_would_cancel)
def keep_both_ops(op: Op, x: tf.Tensor, *others: tf.Tensor) -> list[tf.Tensor]:
    return op.keep(opaque(x), *others)


def _products_subtracted(site: Site) -> tuple[int, ...]:
    inputs = site.node.inputs
    # An optimizer's update subtracts a stored value, which is no second copy of the product.
    if not computes_floats(site) or any(is_made_by(each, ["ReadVariableOp"]) for each in inputs):
        return ()
    return tuple(place for place, each in enumerate(inputs) if is_made_by(each, PRODUCTS))


@rule("Sub", finding="", when=_products_subtracted)
def round_before_subtracting(op: Op, *inputs: tf.Tensor) -> list[tf.Tensor]:
    """Fused, a product minus its own rounded value is not zero, as in x * s - max(x * s)."""
    places: tuple[int, ...] = op.facts  # type: ignore[assignment]
    return op.keep(*(opaque(x) if place in places else x for place, x in enumerate(inputs)))


def _times_zero(x: tf.Tensor) -> tf.Tensor:
    return x * 0


def _is_folded_to_zeros(site: Site) -> bool:
    node = site.node
    if not (computes_floats(site) and node.shapes[0].is_fully_defined()):
        return False
    has_zero = any(_constant(site, each) == 0 for each in node.inputs)
    return has_zero and plain_result(_times_zero, node.dtypes[0], float("inf")) == 0


@rule("Mul", finding="", when=_is_folded_to_zeros)
def drop_the_product(op: Op, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """In some releases Grappler does so, and a loss with a weight of zero may then be NaN."""
    return tf.zeros_like(x) + tf.zeros_like(y)
