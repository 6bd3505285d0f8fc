"""The gradient of max pooling, in a fixed order of operations."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import tensorflow as tf

from keras_xla_guard._compat import xla_ops
from keras_xla_guard._rewrite.registry import Op, require_constant, rule
from keras_xla_guard._rewrite.templates import Declined

# The rewrite has a few ops for each position in the window.
_LARGEST_WINDOW = 64


class Windows(NamedTuple):
    """Pooling windows, with one entry for every axis of the input."""

    sizes: list[int]
    strides: list[int]
    padding: str
    explicit: list[int]

    def margins(self, shape: tf.Tensor, pooled: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The padding before and after each axis."""
        if self.padding == "EXPLICIT":
            return tf.constant(self.explicit[0::2]), tf.constant(self.explicit[1::2])
        total = tf.maximum((pooled - 1) * self.strides + self.sizes - shape, 0)
        before = total // 2 if self.padding == "SAME" else tf.zeros_like(total)
        return before, total - before

    def offsets(self) -> list[list[int]]:
        """The positions in a window, in the order in which the plain kernel visits them."""
        if math.prod(self.sizes) > _LARGEST_WINDOW:
            raise Declined(f"its window has more than {_LARGEST_WINDOW} positions")
        return [list(offset) for offset in itertools.product(*map(range, self.sizes))]


@rule("MaxPoolGrad", "MaxPoolGradV2", "MaxPool3DGrad", finding="pooling-rewritten")
def route_to_first_maximum(
    op: Op, x: tf.Tensor, pooled: tf.Tensor, grad: tf.Tensor, *window: tf.Tensor
) -> tf.Tensor:
    """Each window's gradient goes to its first largest input, as in the plain kernel."""
    given = [require_constant(each, "its window") for each in window]
    sizes, strides = given or (op.attr("ksize"), op.attr("strides"))
    windows = Windows(sizes, strides, op.attr("padding"), op.attr("explicit_paddings", []))
    rank = len(sizes)
    shape, pooled_shape = (tf.reshape(tf.shape(each), [rank]) for each in (x, grad))
    before, after = windows.margins(shape, pooled_shape)
    # No maximum equals NaN, so the margins are never chosen.
    padded = tf.pad(x, tf.stack([before, after], 1), constant_values=tf.cast(math.nan, x.dtype))
    span = (pooled_shape - 1) * strides + 1
    gaps = [stride - 1 for stride in strides]
    is_open, total = tf.ones_like(grad, tf.bool), tf.zeros_like(padded, grad.dtype)
    for offset in windows.offsets():
        is_largest = tf.equal(tf.strided_slice(padded, offset, span + offset, strides), pooled)
        share = tf.where(is_largest & is_open, grad, tf.zeros_like(grad))
        is_open &= ~is_largest
        rest = shape + before + after - span - offset
        total += xla_ops.pad(share, tf.zeros([], grad.dtype), offset, rest, gaps)
    return tf.slice(total, before, shape)
