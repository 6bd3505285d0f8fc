"""Ops that XLA compiles, but that give other results than plain kernels on unusual inputs."""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._rewrite.registry import Op, Site, rule
from keras_xla_guard._rewrite.rules._shared import computes_on_data
from keras_xla_guard._rewrite.templates import require


@rule("LeftShift", "RightShift", finding="", when=computes_on_data)
def clamp_the_shift(op: Op, x: tf.Tensor, places: tf.Tensor) -> list[tf.Tensor]:
    return op.keep(x, tf.clip_by_value(places, 0, 8 * x.dtype.size - 1))


@rule(
    "OneHot",
    finding="",
    when=lambda site: site.node.inputs[0].dtype.size == 1 and not site.obstacle,
)
def widen_the_labels(op: Op, labels: tf.Tensor, *others: tf.Tensor) -> tf.Tensor:
    """XLA counts the classes in the type of the labels, so that class 257 is class 1 again."""
    depth, on, off = others
    return tf.raw_ops.OneHot(
        indices=tf.cast(labels, tf.int32),
        depth=depth,
        on_value=on,
        off_value=off,
        axis=op.attr("axis"),
    )


def _averages_integers(site: Site) -> bool:
    dtype = site.node.dtypes[0]
    return dtype.is_integer and dtype.size < 8 and computes_on_data(site)


@rule("Mean", finding="", when=_averages_integers)
def sum_in_64_bits(op: Op, x: tf.Tensor, axes: tf.Tensor) -> tf.Tensor:
    """As the plain kernel does. XLA's overflows in older releases."""
    return tf.cast(tf.reduce_mean(tf.cast(x, tf.int64), axes, op.attr("keep_dims")), x.dtype)


@rule(
    "Roll",
    finding="",
    when=lambda site: site.node.inputs[1] not in site.knowledge and not site.obstacle,
)
def roll_by_less_than_a_turn(
    op: Op, x: tf.Tensor, shifts: tf.Tensor, axes: tf.Tensor
) -> list[tf.Tensor]:
    """XLA cuts a shift down to 32 bits."""
    if shifts.dtype == tf.int64:
        require((shifts > tf.int32.min) & (shifts < tf.int32.max // 2))  # Plain overflows too.
    sizes = tf.gather(tf.shape(x, shifts.dtype), axes % tf.cast(tf.rank(x), axes.dtype))
    return op.keep(x, shifts % tf.maximum(sizes, 1), axes)


def _is_real(site: Site) -> bool:
    return site.obstacle is None and not site.node.dtypes[0].is_complex


@rule("ConjugateTranspose", finding="", when=_is_real)
def only_transpose(op: Op, x: tf.Tensor, order: tf.Tensor) -> tf.Tensor:
    """XLA passes off a complex result as a real one."""
    return tf.transpose(x, order)


def _takes_float16(site: Site) -> bool:
    return site.obstacle is None and site.node.dtypes[0] == tf.float16


@rule("BesselI0", "BesselI1", finding="", when=_takes_float16)
def compute_in_float32(op: Op, x: tf.Tensor) -> tf.Tensor:
    """In float16, a factor of the result overflows before the result does."""
    return tf.cast(getattr(tf.raw_ops, op.type)(x=tf.cast(x, tf.float32)), x.dtype)


@rule("TensorListResize", finding="", when=lambda site: site.node.origin.is_gradient)
def keep_full_size(op: Op, gradients: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """The gradient of a growing array shrinks again, dropping only items that it is done with."""
    return gradients
