"""Activations and the gradients of elementwise ops, at zero, NaN and infinity."""

from __future__ import annotations

import math

import tensorflow as tf

from keras_xla_guard._rewrite.registry import Op, Site, rule
from keras_xla_guard._rewrite.rules._plain import plain_result
from keras_xla_guard._rewrite.rules._shared import (
    computes_floats,
    computes_floats_on_a_cpu,
    computes_on_data,
)

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


@rule("SqrtGrad", "RsqrtGrad", "ReciprocalGrad", finding="", when=computes_on_data)
def keep_a_zero_gradient(op: Op, y: tf.Tensor, grad: tf.Tensor) -> tf.Tensor:
    """Even at an infinite slope, as in where(x > 0, sqrt(x), 0). XLA also omits the conjugate."""
    if op.type == "RsqrtGrad":
        # In the plain kernel's order. XLA takes the cube first, which float16 often cannot hold.
        result = (grad * y) * (y * y) * -0.5
    else:
        (result,) = op.keep(tf.math.conj(y), grad)
    return tf.where(tf.equal(grad, 0), grad, result)


@rule("ReluGrad", "Relu6Grad", finding="", when=computes_floats_on_a_cpu)
def multiply_by_the_slope(op: Op, grad: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """The plain kernel multiplies, so a gradient that has overflowed leaves a NaN where x < 0."""
    is_active = (x > 0) & (x < 6) if op.type == "Relu6Grad" else x > 0
    return tf.where(is_active, grad, grad * 0)


@rule("Relu", "Relu6", finding="", when=computes_floats_on_a_cpu)
def clamp_all_but_nan(op: Op, x: tf.Tensor) -> tf.Tensor:
    """XLA's `Relu` alone keeps a NaN, but makes it 0 when fused into a large sum or pooling."""
    return tf.where(tf.math.is_nan(x), x, op.keep(x)[0])


@rule("EluGrad", finding="", when=computes_floats)
def take_the_right_hand_slope(op: Op, grad: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return tf.where(y < 0, (y + 1) * grad, grad)


def _rounds_selu_to_zero(site: Site) -> bool:
    dtype = site.node.dtypes[0]
    return computes_floats_on_a_cpu(site) and plain_result(tf.nn.selu, dtype, -1e-20) == 0


@rule("Selu", finding="", when=_rounds_selu_to_zero)
def subtract_one_after_the_power(op: Op, x: tf.Tensor) -> tf.Tensor:
    """As the plain kernel does. Just below zero, this decides which slope the gradient takes."""
    return tf.where(x < 0, (tf.exp(x) - 1) * (_SELU_SCALE * _SELU_ALPHA), x * _SELU_SCALE)


def _selu_gradient(grad: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.SeluGrad(gradients=grad, outputs=y)


@rule("SeluGrad", finding="", when=computes_floats)
def take_the_scaled_right_hand_slope(op: Op, grad: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """At zero, as for an input of padding, XLA takes the steeper slope on the left."""
    result = grad * tf.where(
        y < 0, y + _SELU_SCALE * _SELU_ALPHA, tf.constant(_SELU_SCALE, y.dtype)
    )
    passes_nan_on = math.isnan(plain_result(_selu_gradient, y.dtype, 1.0, math.nan))
    return tf.where(tf.math.is_nan(y), y, result) if passes_nan_on else result
