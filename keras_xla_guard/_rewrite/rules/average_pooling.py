"""Average pooling with "same" padding, which XLA takes very long to compile.

XLA counts the inputs under each window by pooling a tensor of ones in its interpreter, for half a
minute on a large image. Along one axis that count is a difference of two numbers.
"""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from keras_xla_guard._rewrite.registry import Op, Site, rule
from keras_xla_guard._rewrite.rules._shared import widened
from keras_xla_guard._rewrite.templates import require


class _Margins(NamedTuple):
    before: tf.Tensor
    after: tf.Tensor
    # For each window, its size over the number of its inputs that are no padding.
    correction: tf.Tensor


def _margins(op: Op, shape: tf.Tensor, dtype: tf.DType) -> _Margins:
    sizes, strides = op.attr("ksize"), op.attr("strides")
    pooled = -(-shape // strides)
    total = tf.maximum((pooled - 1) * strides + sizes - shape, 0)
    before, correction = total // 2, tf.ones([], dtype)
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        if size > 1:
            starts = tf.range(pooled[axis]) * stride - before[axis]
            counts = tf.minimum(starts + size, shape[axis]) - tf.maximum(starts, 0)
            along_axis = [-1 if each == axis else 1 for each in range(len(sizes))]
            correction *= tf.reshape(size / tf.cast(counts, dtype), along_axis)
    return _Margins(before, total - before, correction)


def _without_padding(op: Op, **inputs: tf.Tensor) -> tf.Tensor:
    attrs = {name: op.attr(name) for name in ("ksize", "strides", "data_format")}
    return getattr(tf.raw_ops, op.type)(**inputs, **attrs, padding="VALID")


def _pads(site: Site) -> bool:
    attrs = site.node.attrs
    # A window no larger than its stride, as in downsampling, covers each input once at most.
    overlaps = any(map(int.__gt__, attrs["ksize"].list.i, attrs["strides"].list.i))
    return site.obstacle is None and attrs["padding"].s == b"SAME" and overlaps


@rule("AvgPool", "AvgPool3D", finding="", when=_pads)
def pad_and_correct(op: Op, x: tf.Tensor) -> tf.Tensor:
    wide = widened(x)
    before, after, correction = _margins(op, tf.shape(x), wide.dtype)
    padded = tf.pad(wide, tf.stack([before, after], 1))
    pooled = _without_padding(op, **{"value" if op.type == "AvgPool" else "input": padded})
    return tf.cast(pooled * correction, x.dtype)


@rule("AvgPoolGrad", "AvgPool3DGrad", finding="", when=_pads)
def correct_and_crop(op: Op, shape: tf.Tensor, grad: tf.Tensor) -> tf.Tensor:
    wide = widened(grad)
    before, after, correction = _margins(op, shape, wide.dtype)
    if op.device_type == "CPU":
        # The plain kernel spreads a gradient too far if a window is wider than the whole input.
        sizes = tf.constant(op.attr("ksize"))
        require((shape >= sizes) | (shape <= sizes - before))
    padded = _without_padding(op, orig_input_shape=shape + before + after, grad=wide * correction)
    return tf.cast(tf.slice(padded, before, shape), grad.dtype)
