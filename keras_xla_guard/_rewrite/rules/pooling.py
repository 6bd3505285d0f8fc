"""Max pooling and its gradient: ties, NaN and infinity, and a fixed order of operations."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import tensorflow as tf

from keras_xla_guard._compat import xla_ops
from keras_xla_guard._diagnose.hazards import LARGEST_REWRITTEN_WINDOW
from keras_xla_guard._rewrite.registry import Op, Site, require_constant, rule
from keras_xla_guard._rewrite.rules._plain import plain_result
from keras_xla_guard._rewrite.rules._shared import computes_floats_on_a_cpu, widened
from keras_xla_guard._rewrite.templates import Declined, require

# TensorFlow's own 3-D kernel counts an input this close to the maximum as a tie.
_TIE = 1e-5
# The rewrite's work grows with the window. This covers the usual 2x2 and 3x3.
_LARGEST_WINDOW_FOR_SPEED = 9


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
        if math.prod(self.sizes) > LARGEST_REWRITTEN_WINDOW:
            raise Declined(f"its window has more than {LARGEST_REWRITTEN_WINDOW} positions")
        return [list(offset) for offset in itertools.product(*map(range, self.sizes))]


class _Routes:
    """The ways from the windows of a pooling gradient back to its input."""

    def __init__(self, op: Op, x: tf.Tensor, grad: tf.Tensor, window: Iterable[tf.Tensor]) -> None:
        given = [require_constant(each, "its window") for each in window]
        sizes, self._strides = given or (op.attr("ksize"), op.attr("strides"))
        explicit = op.attr("explicit_paddings", [])
        windows = Windows(sizes, self._strides, op.attr("padding"), explicit)
        self._shape, self.pooled_shape = (tf.reshape(tf.shape(t), [len(sizes)]) for t in (x, grad))
        self._before, self._after = windows.margins(self._shape, self.pooled_shape)
        self._span = (self.pooled_shape - 1) * self._strides + 1
        self._x, self._grad, self._offsets = x, grad, windows.offsets()

    def views(self) -> Iterator[tuple[tf.Tensor, tf.Tensor]]:
        """For each position in a window: the inputs there, and which of them are no padding."""
        margins = tf.stack([self._before, self._after], 1)
        padded, is_real = (tf.pad(t, margins) for t in (self._x, tf.ones_like(self._x, tf.bool)))
        for offset in self._offsets:
            bounds = offset, self._span + offset, self._strides
            yield tf.strided_slice(padded, *bounds), tf.strided_slice(is_real, *bounds)

    def send(self, receives: Callable[[int], tf.Tensor]) -> tf.Tensor:
        """The gradient of the input. `receives` says which windows pick a given position."""
        whole, gaps = self._shape + self._before + self._after, [s - 1 for s in self._strides]
        zero, total = tf.zeros([], self._grad.dtype), tf.zeros(whole, self._grad.dtype)
        for place, offset in enumerate(self._offsets):
            share = tf.where(receives(place), self._grad, zero)
            total += xla_ops.pad(share, zero, offset, whole - self._span - offset, gaps)
        return tf.slice(total, self._before, self._shape)


def _receivers_among_ties(x: tf.Tensor) -> tf.Tensor:
    volume, window = tf.fill([1, 2, 2, 2, 1], x), {"ksize": [1, 2, 2, 2, 1], "padding": "VALID"}
    pooled = tf.raw_ops.MaxPool3D(input=volume, strides=[1] * 5, **window)
    inputs = {"orig_input": volume, "orig_output": pooled, "grad": tf.ones_like(pooled)}
    return tf.reduce_sum(tf.raw_ops.MaxPool3DGrad(**inputs, strides=[1] * 5, **window))


def _rewards_every_tie(site: Site) -> bool:
    """TensorFlow's own kernel for a CPU does, and oneDNN's does not. The one in use is asked."""
    dtype, device = site.node.dtypes[0], site.device_type
    can_ask = dtype in (tf.float32, tf.bfloat16) and tf.config.list_logical_devices(device)
    return bool(can_ask) and plain_result(_receivers_among_ties, dtype, 1.0, device=device) > 1


@rule("MaxPool3DGrad", finding="", when=lambda site: not site.obstacle and _rewards_every_tie(site))
@rule(
    "MaxPool3DGrad",
    finding="pooling-rewritten",
    when=lambda site: site.obstacle and _rewards_every_tie(site),
)
def route_to_every_maximum(op: Op, x: tf.Tensor, pooled: tf.Tensor, grad: tf.Tensor) -> tf.Tensor:
    require(x > -math.inf)
    routes, lowest = _Routes(op, x, grad, ()), tf.constant(x.dtype.min, x.dtype)
    views = list(routes.views())
    largest = functools.reduce(tf.maximum, (tf.where(real, view, lowest) for view, real in views))
    # One bit for each position, so that all are judged by one computation of `x`.
    bits = tf.int32 if len(views) < 32 else tf.int64
    ties = tf.zeros(routes.pooled_shape, bits)
    for view, _ in reversed(views):
        ties = ties * 2 + tf.cast(tf.abs(view - largest) < _TIE, bits)
    ties = xla_ops.barrier(ties)
    return routes.send(lambda place: tf.not_equal(tf.bitwise.right_shift(ties, place) & 1, 0))


def _is_on_a_cpu(site: Site) -> bool:
    """There XLA's own kernel is slower, and picks another of equal inputs in some windows."""
    return site.obstacle is None and site.device_type == "CPU"


def _has_small_windows_on_a_gpu(site: Site) -> bool:
    """There XLA's own kernel stores every index of each maximum, and then scatters."""
    is_small = math.prod(site.node.attrs["ksize"].list.i) <= _LARGEST_WINDOW_FOR_SPEED
    return site.obstacle is None and site.device_type == "GPU" and is_small


@rule("MaxPoolGrad", finding="", when=_has_small_windows_on_a_gpu, is_for_speed=True)
@rule("MaxPoolGrad", "MaxPoolGradV2", "MaxPool3DGrad", finding="", when=_is_on_a_cpu)
@rule("MaxPoolGrad", "MaxPoolGradV2", "MaxPool3DGrad", finding="pooling-rewritten")
def route_to_first_maximum(
    op: Op, x: tf.Tensor, pooled: tf.Tensor, grad: tf.Tensor, *window: tf.Tensor
) -> tf.Tensor:
    """Each window's gradient goes to its first largest input, as in the plain kernel."""
    routes = _Routes(op, x, grad, window)
    # Not found by comparing with `pooled`: XLA may compute `x` twice, and round it differently.
    first, largest = tf.fill(routes.pooled_shape, -1), tf.zeros_like(pooled)
    for place, (view, is_real) in enumerate(routes.views()):
        is_larger = is_real & ((view > largest) | (first < 0))
        first, largest = tf.where(is_larger, place, first), tf.where(is_larger, view, largest)
    if op.device_type == "CPU" and x.dtype.is_floating:
        # On some processors, the plain kernel gives such a window's gradient to none of them.
        require(largest > -math.inf)
    first = xla_ops.barrier(first)
    return routes.send(lambda place: tf.equal(first, place))


@rule("MaxPool", "MaxPoolV2", "MaxPool3D", finding="", when=computes_floats_on_a_cpu)
def start_from_the_lowest_number(op: Op, x: tf.Tensor, *window: tf.Tensor) -> tf.Tensor:
    """XLA starts from minus infinity, which is then its result for a masked window."""
    if op.type == "MaxPool3D" or x.dtype == tf.bfloat16:
        # What the plain kernel makes of NaN or minus infinity depends on whether it is oneDNN's.
        require(x > -math.inf)
    else:
        # The plain kernel skips a NaN. XLA's pass it on, or skip other inputs along with it.
        require(~tf.math.is_nan(tf.reduce_sum(widened(x))))
    (pooled,), lowest = op.keep(x, *window), tf.constant(x.dtype.min, x.dtype)
    return tf.where(pooled < lowest, lowest, pooled)
