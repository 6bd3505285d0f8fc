"""The gradient of max pooling, in a fixed order of operations."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import tensorflow as tf

from keras_xla_guard._compat import xla_ops
from keras_xla_guard._rewrite.registry import Op, Site, require_constant, rule
from keras_xla_guard._rewrite.templates import Declined

# The rewrite has a few ops for each position in the window.
_LARGEST_WINDOW = 64
# Up to here, it is also several times as fast on a CPU as XLA's own kernel.
_LARGEST_FASTER_WINDOW = 9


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


def _is_slow_on_a_cpu(site: Site) -> bool:
    is_small = math.prod(site.node.attrs["ksize"].list.i) <= _LARGEST_FASTER_WINDOW
    return is_small and site.obstacle is None and site.device_type == "CPU"


@rule("MaxPoolGrad", finding="", when=_is_slow_on_a_cpu)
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
    margins = tf.stack([before, after], 1)
    padded, is_real = tf.pad(x, margins), tf.pad(tf.ones_like(x, tf.bool), margins)
    span, offsets = (pooled_shape - 1) * strides + 1, windows.offsets()
    # Not found by comparing with `pooled`: XLA may compute `x` twice, and round it differently.
    first, largest = tf.fill(pooled_shape, -1), tf.zeros_like(pooled)
    for place, offset in enumerate(offsets):
        view, counts = (
            tf.strided_slice(each, offset, span + offset, strides) for each in (padded, is_real)
        )
        is_larger = counts & ((view > largest) | (first < 0))
        first, largest = tf.where(is_larger, place, first), tf.where(is_larger, view, largest)
    first, gaps = xla_ops.barrier(first), [stride - 1 for stride in strides]
    zero, total = tf.zeros([], grad.dtype), tf.zeros_like(padded, grad.dtype)
    for place, offset in enumerate(offsets):
        rest = shape + before + after - span - offset
        total += xla_ops.pad(tf.where(tf.equal(first, place), grad, zero), zero, offset, rest, gaps)
    return tf.slice(total, before, shape)
