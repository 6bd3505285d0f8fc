"""Max pooling that also says where each maximum lies, and its gradient."""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._compat import xla_ops
from keras_xla_guard._rewrite.registry import Op, rule
from keras_xla_guard._rewrite.rules.pooling import Windows
from keras_xla_guard._rewrite.templates import Declined, require


class _Layout:
    """How the windows of an op lie over its input."""

    def __init__(self, op: Op, x: tf.Tensor) -> None:
        sizes, strides, padding = op.attr("ksize"), op.attr("strides"), op.attr("padding")
        if {sizes[0], sizes[3], strides[0], strides[3]} != {1}:
            raise Declined("it pools across images or channels")
        self.windows = Windows(sizes, strides, padding, [])
        self.shape = tf.reshape(tf.shape(x), [4])
        reach = self.shape - (sizes if padding == "VALID" else 1)
        require(reach[1:] >= 0)
        require(tf.size(x, tf.int64) <= tf.int32.max)
        self.pooled = tf.maximum(reach // strides + 1, 0)
        self.before, self.after = self.windows.margins(self.shape, self.pooled)
        self.span = tf.maximum((self.pooled - 1) * strides + 1, 0)
        images = self.shape[:1] if op.attr("include_batch_in_index") else [1]
        counted = tf.concat([images, self.shape[1:]], 0)
        # The index that the op reports for each input, and -1 in the margins.
        self.indices = self.views(tf.reshape(tf.range(tf.reduce_prod(counted)), counted), -1)

    def views(self, x: tf.Tensor, filler: int) -> list[tf.Tensor]:
        """For each position in a window, the elements of `x` there."""
        margins = tf.stack([self.before, self.after], 1)
        padded = tf.pad(x, margins, constant_values=tf.cast(filler, x.dtype))
        return [
            tf.strided_slice(padded, offset, self.span + offset, self.windows.strides)
            for offset in self.windows.offsets()
        ]


@rule("MaxPoolWithArgmax")
def track_first_maximum(op: Op, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """A CPU starts from a window's first input, even a NaN, and leaves it only for a larger."""
    if op.device_type == "GPU":
        # A GPU starts from the lowest finite number instead.
        require(x > tf.constant(x.dtype.min, x.dtype))
    layout = _Layout(op, x)
    best, place = tf.zeros(layout.pooled, x.dtype), tf.fill(layout.pooled, -1)
    for value, index in zip(layout.views(x, 0), layout.indices, strict=True):
        wins = (index >= 0) & ((place < 0) | (value > best))
        best, place = tf.where(wins, value, best), tf.where(wins, index, place)
    return best, tf.cast(place, op.attr("Targmax"))


@rule("MaxPoolGradWithArgmax")
def route_to_argmax(op: Op, x: tf.Tensor, grad: tf.Tensor, argmax: tf.Tensor) -> tf.Tensor:
    """Not a scatter, whose order on a GPU is either not fixed or slow."""
    layout = _Layout(op, x)
    require(tf.equal(tf.shape(grad), layout.pooled) & tf.equal(tf.shape(argmax), layout.pooled))
    whole = layout.shape + layout.before + layout.after
    gaps = [stride - 1 for stride in layout.windows.strides]
    total, is_placed = tf.zeros(whole, grad.dtype), tf.zeros_like(argmax, tf.bool)
    for offset, index in zip(layout.windows.offsets(), layout.indices, strict=True):
        is_here = tf.equal(tf.cast(index, argmax.dtype), argmax)
        share, rest = tf.where(is_here, grad, tf.zeros_like(grad)), whole - layout.span - offset
        total += xla_ops.pad(share, tf.zeros([], grad.dtype), offset, rest, gaps)
        is_placed |= is_here
    # The plain kernel also follows an index that points out of its window.
    require(is_placed & (argmax >= 0))
    return tf.slice(total, layout.before, layout.shape)
