"""Fused batch normalization of data that lies far from zero."""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._rewrite.registry import Op, rule
from keras_xla_guard._rewrite.rules._shared import computes_floats


@rule("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3", finding="", when=computes_floats)
def centre_first(
    op: Op,
    x: tf.Tensor,
    scale: tf.Tensor,
    offset: tf.Tensor,
    mean: tf.Tensor,
    variance: tf.Tensor,
) -> list[tf.Tensor]:
    """XLA takes the variance as E[x^2] - E[x]^2, which loses every digit if the mean is large."""
    layout = op.attr("data_format")
    per_channel = [-1 if axis == "C" else 1 for axis in layout]
    wide = tf.cast(x, tf.float32)
    if not op.attr("is_training"):
        factor = scale * tf.math.rsqrt(variance + op.attr("epsilon"))
        centre, factor, shift = (tf.reshape(each, per_channel) for each in (mean, factor, offset))
        y = tf.cast((wide - centre) * factor + shift, x.dtype)
        return [y, *op.keep(x, scale, offset, mean, variance)[1:]]
    # The mean of one example is cheap, and within sqrt(batch size) deviations of the batch's.
    centre = tf.reduce_mean(wide[:1], [axis for axis, name in enumerate(layout) if name != "C"])
    centre = tf.where(tf.math.is_finite(centre), centre, 0.0)
    attrs = {name: op.attr(name) for name in ("epsilon", "exponential_avg_factor", "data_format")}
    # The op itself still runs, since its later results are in each device's own convention.
    y, new_mean, new_variance, batch_mean, *saved = getattr(tf.raw_ops, op.type)(
        x=wide - tf.reshape(centre, per_channel),
        scale=scale,
        offset=offset,
        mean=mean,
        variance=variance,
        is_training=True,
        **attrs,
    )
    new_mean += attrs["exponential_avg_factor"] * centre
    return [tf.cast(y, x.dtype), new_mean, new_variance, batch_mean + centre, *saved]
