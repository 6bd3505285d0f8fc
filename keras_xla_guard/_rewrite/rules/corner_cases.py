"""Ops that XLA compiles, but that give other results than plain kernels on unusual inputs."""

from __future__ import annotations

import platform

import tensorflow as tf

from keras_xla_guard._rewrite.registry import Op, Site, rule

# The least number that rounds to infinity in float16.
_FLOAT16_OVERFLOW = 65520.0


def _takes_float_data(site: Site) -> bool:
    x = site.node.inputs[0]
    return site.obstacle is None and x.dtype.is_floating and x not in site.knowledge


def _makes_integers_on_a_cpu(site: Site) -> bool:
    target = site.node.dtypes[0]
    is_covered = target.is_integer and (target.size < 4 or not target.is_unsigned)
    return is_covered and site.device_type == "CPU" and _takes_float_data(site)


@rule("Cast", finding="", when=_makes_integers_on_a_cpu)
def overflow_as_a_cpu_does(op: Op, x: tf.Tensor) -> tf.Tensor:
    """XLA saturates. A CPU wraps small integers, and x86 makes the lowest of what does not fit."""
    wide = tf.int64 if op.attr("DstT") == tf.int64 else tf.int32
    result = tf.cast(x, wide)
    if platform.machine().lower() in ("x86_64", "amd64"):
        exact = x if x.dtype == tf.float64 else tf.cast(x, tf.float32)
        result = tf.where(tf.abs(exact) < -float(wide.min), result, tf.constant(wide.min, wide))
    return tf.cast(result, op.attr("DstT"))


@rule("LeftShift", "RightShift", finding="", when=lambda s: s.node.inputs[1] not in s.knowledge)
def clamp_the_shift(op: Op, x: tf.Tensor, places: tf.Tensor) -> list[tf.Tensor]:
    return op.keep(x, tf.clip_by_value(places, 0, 8 * x.dtype.size - 1))


@rule(
    "ResizeBilinearGrad",
    finding="",
    when=lambda site: site.obstacle is None and site.node.dtypes[0] != tf.float32,
)
def resize_gradient_in_float32(op: Op, grad: tf.Tensor, image: tf.Tensor) -> tf.Tensor:
    """For other types, XLA's kernel passes off its float32 result as one of that type."""
    wide = tf.raw_ops.ResizeBilinearGrad(
        grads=grad,
        original_image=tf.cast(image, tf.float32),
        align_corners=op.attr("align_corners"),
        half_pixel_centers=op.attr("half_pixel_centers"),
    )
    return tf.cast(wide, image.dtype)


@rule("TensorListResize", finding="", when=lambda site: site.node.origin.is_gradient)
def keep_full_size(op: Op, gradients: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """The gradient of a growing array shrinks again, dropping only items that it is done with."""
    return gradients


def _widens_float16(site: Site) -> bool:
    is_half = site.node.inputs[0].dtype == tf.float16
    return is_half and site.obstacle is None and site.node.dtypes[0] in (tf.float32, tf.float64)


@rule("Cast", finding="", when=_widens_float16)
def overflow_as_float16_does(op: Op, x: tf.Tensor) -> tf.Tensor:
    """XLA may skip the rounding to float16, and so the overflow that loss scaling looks for."""
    (wide,) = op.keep(x)
    return tf.where(tf.abs(wide) >= _FLOAT16_OVERFLOW, wide * float("inf"), wide)
