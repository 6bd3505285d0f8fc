"""Ops that XLA compiles, but that give other results than plain kernels on unusual inputs."""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._rewrite.registry import Op, Site, rule

# The least number that rounds to infinity in float16.
_FLOAT16_OVERFLOW = 65520.0


def _takes_floats(site: Site) -> bool:
    return site.obstacle is None and site.node.inputs[0].dtype.is_floating


@rule("ArgMax", "ArgMin", finding="", when=_takes_floats)
def skip_nan(op: Op, x: tf.Tensor, axis: tf.Tensor) -> list[tf.Tensor]:
    """The plain kernel starts from the lowest finite number, and NaN never beats it."""
    worst = tf.constant(x.dtype.min if op.type == "ArgMax" else x.dtype.max, x.dtype)
    is_better = x > worst if op.type == "ArgMax" else x < worst
    return op.keep(tf.where(is_better, x, worst), axis)


def _narrows_floats(site: Site) -> bool:
    target = site.node.dtypes[0]
    return (
        _takes_floats(site) and target.is_integer and target.size < 4 and site.device_type == "CPU"
    )


@rule("Cast", finding="", when=_narrows_floats)
def wrap_around(op: Op, x: tf.Tensor) -> tf.Tensor:
    """A CPU wraps a float that does not fit a small integer, where XLA saturates."""
    return tf.cast(tf.cast(x, tf.int32), op.attr("DstT"))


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
