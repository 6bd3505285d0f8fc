"""Division of floats, which XLA would regroup or turn into a product."""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._rewrite.registry import Op, Site, rule
from keras_xla_guard._rewrite.rules._opaque import is_made_by, opaque, rounded, true_divisor
from keras_xla_guard._rewrite.rules._shared import computes_floats

_QUOTIENTS = ("Div", "RealDiv", "Reciprocal", "Inv")


def _is_chained(site: Site) -> bool:
    return computes_floats(site) and is_made_by(site.node.inputs[0], _QUOTIENTS)


@rule("Div", "RealDiv", finding="", when=_is_chained)
def divide_twice(op: Op, x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor]:
    """XLA would make x / (y * y) of x / y / y, as in a gradient, and y * y may underflow."""
    return op.keep(opaque(x), true_divisor(x, y))


def _may_be_inverted(site: Site) -> bool:
    divisor, shape = site.node.inputs[1], site.node.shapes[0]
    # By a constant, Grappler has plain multiply too.
    if not computes_floats(site) or divisor.node.op == "Const":
        return False
    is_full_size = shape.is_fully_defined() and divisor.shape == shape
    return not is_full_size or is_made_by(divisor, _QUOTIENTS)


@rule("Div", "RealDiv", finding="", when=_may_be_inverted)
def really_divide(op: Op, x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor]:
    """So that x / max(x) reaches 1."""
    return op.keep(x, true_divisor(x, y))


@rule("DivNoNan", finding="", when=computes_floats)
def really_divide_or_zero(op: Op, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.equal(y, 0), tf.zeros([], x.dtype), opaque(x) / true_divisor(x, y))


@rule("FloorDiv", "TruncateDiv", finding="", when=computes_floats)
def round_the_true_quotient(op: Op, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    quotient = rounded(opaque(x) / true_divisor(x, y))
    if op.type == "FloorDiv":
        return tf.floor(quotient)
    return tf.where(quotient < 0, tf.math.ceil(quotient), tf.floor(quotient))
