"""Ops whose two kernels agree on ordinary values only. On any others, the step runs plain."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_xla_guard._compat.tf_internals import is_before
from keras_xla_guard._rewrite.registry import Op, Site, rule
from keras_xla_guard._rewrite.rules._shared import computes_floats, computes_on_data
from keras_xla_guard._rewrite.templates import require

# Beyond this, the series behind the special functions converge slowly or not at all.
_LARGEST_ARGUMENT = 1e4


def _is_moderate(x: tf.Tensor) -> tf.Tensor:
    return (x > 1e-20) & (x < _LARGEST_ARGUMENT)


def _is_finite(x: tf.Tensor) -> tf.Tensor:
    if x.dtype.is_complex:
        return tf.math.is_finite(tf.math.real(x)) & tf.math.is_finite(tf.math.imag(x))
    return tf.math.is_finite(x)


def _suits_the_gamma_series(a: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    return _is_moderate(a) & (x >= 0) & (x < _LARGEST_ARGUMENT)


def _has_a_gamma_density(a: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """Where it underflows, some releases' plain kernels give a slope of zero."""
    lowest = math.log(np.finfo(x.dtype.as_numpy_dtype).tiny)
    return tf.equal(x, 0) | (a * tf.math.log(x) - x - tf.math.lgamma(a) > lowest + 10)


_DOMAINS: dict[str, Callable[..., tf.Tensor]] = {
    **dict.fromkeys(("Igamma", "Igammac"), _suits_the_gamma_series),
    **dict.fromkeys(
        ("IgammaGradA", "RandomGammaGrad"),
        lambda a, x: _suits_the_gamma_series(a, x) & _has_a_gamma_density(a, x),
    ),
    "Betainc": lambda a, b, x: _is_moderate(a) & _is_moderate(b) & (x >= 0) & (x <= 1),
    "Zeta": lambda x, q: (x > 1) & (x < 20) & (q > 0) & (q < 1e9),
    "Polygamma": lambda n, x: (n >= 0) & (n < 20) & (x > 0) & (x < 1e9),
}


@rule(*_DOMAINS, finding="", when=computes_floats)
def only_within_the_domain(op: Op, *inputs: tf.Tensor) -> list[tf.Tensor]:
    is_within = _DOMAINS[op.type](*inputs)
    require(is_within)
    # XLA sums a series until it converges, even in a step whose condition has failed.
    return op.keep(*(tf.where(is_within, x, tf.ones([], x.dtype)) for x in inputs))


def _takes_complex_data(site: Site) -> bool:
    return site.node.inputs[0].dtype.is_complex and computes_on_data(site)


def _multiplies_other_zeros(site: Site) -> bool:
    """Whether one kernel of a convolution multiplies by zeros that the other one skips.

    They come from padding, from strides, and from the other channels of a depthwise filter.
    """
    node = site.node
    if site.device_type != "CPU" or not computes_on_data(site) or not node.dtypes[0].is_floating:
        return False
    if node.dtypes[0] == tf.float64:
        return True
    is_everyday = node.op.startswith("Conv2D") and set(node.attrs["strides"].list.i) == {1}
    return "Backprop" in node.op and (is_before(2, 22) or not is_everyday)


@rule(
    *"""Conv Conv2D Conv2DBackpropFilter Conv2DBackpropInput Conv3D Conv3DBackpropFilterV2
    Conv3DBackpropInputV2 DepthwiseConv2dNative DepthwiseConv2dNativeBackpropFilter
    DepthwiseConv2dNativeBackpropInput""".split(),
    finding="",
    when=_multiplies_other_zeros,
)
@rule(*"Div DivNoNan Inv RealDiv Reciprocal Xdivy".split(), finding="", when=_takes_complex_data)
@rule(
    *"AdjustContrastv2 HSVToRGB LRN LRNGrad RGBToHSV".split(),
    finding="",
    when=computes_floats,
)
def only_finite_inputs(op: Op, *inputs: tf.Tensor) -> list[tf.Tensor]:
    """The two kernels would leave NaN in different places."""
    for x in inputs:
        if not x.dtype.is_integer:
            require(_is_finite(x))
    return op.keep(*inputs)


@rule("Erf", finding="", when=lambda s: s.node.dtypes[0] == tf.float64 and computes_floats(s))
def only_with_a_finite_square(op: Op, x: tf.Tensor) -> list[tf.Tensor]:
    """In newer releases, the plain kernel gives NaN otherwise."""
    require(~tf.math.is_inf(x * x))
    return op.keep(x)


@rule("ClipByValue", finding="", when=computes_on_data)
def only_between_ordered_bounds(
    op: Op, x: tf.Tensor, low: tf.Tensor, high: tf.Tensor
) -> list[tf.Tensor]:
    require((low <= high) & tf.equal(x, x))
    return op.keep(x, low, high)


@rule("AdjustHue", finding="", when=computes_floats)
def turn_the_hue_above_zero(op: Op, images: tf.Tensor, delta: tf.Tensor) -> tf.Tensor:
    """XLA goes through HSV, which has no place for the negative pixels of a standardized image."""
    require(tf.math.is_finite(images) & (tf.abs(delta) <= 1))
    darkest = tf.reduce_min(images, -1, keepdims=True)
    return op.keep(images - darkest, delta)[0] + darkest


@rule("Cholesky", finding="", when=lambda site: site.obstacle is None)
def only_positive_definite(op: Op, matrices: tf.Tensor) -> tf.Tensor:
    (factors,) = op.keep(matrices)
    require(tf.math.real(tf.linalg.diag_part(factors)) > 0)
    return factors


@rule("MatrixTriangularSolve", finding="", when=computes_on_data)
def only_solvable_systems(op: Op, matrices: tf.Tensor, sides: tf.Tensor) -> tf.Tensor:
    (solutions,) = op.keep(matrices, sides)
    diagonals = tf.linalg.diag_part(matrices)
    require(_is_finite(diagonals) & tf.not_equal(diagonals, 0))
    require(_is_finite(solutions))
    return solutions
