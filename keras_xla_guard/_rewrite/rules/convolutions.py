"""Convolutions that XLA compiles badly for a CPU, as arithmetic that it compiles well."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from keras_xla_guard._compat import xla_ops
from keras_xla_guard._graph.evaluate import static_value
from keras_xla_guard._graph.ir import Value
from keras_xla_guard._rewrite.registry import Op, Site, rule
from keras_xla_guard._rewrite.rules._shared import dimensions
from keras_xla_guard._rewrite.rules.pooling import Windows

# The rewrites have a few ops for each position in the filter.
_LARGEST_FILTER = 25


def _filter_on_a_cpu(site: Site) -> tuple[int, ...] | None:
    """The filter's shape, for an undilated convolution of floats with their channels last."""
    node = site.node
    if site.obstacle or site.device_type != "CPU" or node.dtypes[0] not in (tf.float32, tf.float64):
        return None
    if node.attrs["data_format"].s != b"NHWC" or set(node.attrs["dilations"].list.i) != {1}:
        return None
    if any(value.shape.rank is None for value in node.inputs):
        return None
    shape = node.inputs[1].shape
    if node.op.endswith("Filter"):
        sizes = static_value(node.inputs[1])
        shape = node.shapes[0] if sizes is None else tf.TensorShape(sizes)
    return tuple(shape) if shape.is_fully_defined() else None


def _small_depthwise_filter(site: Site) -> tuple[int, ...] | None:
    shape = _filter_on_a_cpu(site)
    return shape if shape and shape[0] * shape[1] <= _LARGEST_FILTER and shape[3] == 1 else None


class _Geometry:
    """Where the filter lies on an image of `shape`."""

    def __init__(self, op: Op, shape: Any) -> None:
        filter_shape: Any = op.facts
        sizes, self.strides = [1, *filter_shape[:2], 1], op.attr("strides")
        padding = op.attr("padding")
        windows = Windows(sizes, self.strides, padding, op.attr("explicit_paddings", []))
        self.sizes, self.shape = tf.constant(sizes), tf.reshape(shape, [4])
        self.offsets = list(itertools.product(*map(range, sizes)))
        self.before, self.after = windows.margins(self.shape, (self.shape - 1) // self.strides + 1)
        if padding == "VALID":
            self.after = self.before
        # From the first position of the filter to its last.
        room = self.shape + self.before + self.after - self.sizes
        self.span = room // self.strides * self.strides + 1

    def views(self, x: tf.Tensor) -> Iterator[tf.Tensor]:
        """For each position in the filter, the pixels that it meets."""
        padded = xla_ops.barrier(tf.pad(x, tf.stack([self.before, self.after], 1)))
        for offset in self.offsets:
            yield tf.strided_slice(padded, offset, self.span + offset, self.strides)


def _weighted_sum(views: Iterator[tf.Tensor], weights: list[tf.Tensor]) -> tf.Tensor:
    products = [view * weight for view, weight in zip(views, weights, strict=True)]
    return xla_ops.barrier(tf.add_n(products))


def _taps(weights: tf.Tensor) -> list[tf.Tensor]:
    return tf.unstack(tf.reshape(weights, [-1, weights.shape[2]]))


@rule("DepthwiseConv2dNative", finding="", when=_small_depthwise_filter)
def sum_shifted_images(op: Op, x: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    return _weighted_sum(_Geometry(op, tf.shape(x)).views(x), _taps(weights))


@rule("DepthwiseConv2dNativeBackpropInput", finding="", when=_small_depthwise_filter)
def sum_shifted_gradients(
    op: Op, shape: tf.Tensor, weights: tf.Tensor, grad: tf.Tensor
) -> tf.Tensor:
    """The same sum, with the filter turned round, over the gradient spread out by the strides."""
    geometry = _Geometry(op, shape)
    before = geometry.sizes - 1 - geometry.before
    after = geometry.shape + geometry.before - geometry.span
    gaps = [stride - 1 for stride in geometry.strides]
    spread = xla_ops.pad(grad, tf.zeros([], grad.dtype), tf.maximum(before, 0), [0] * 4, gaps)
    spread = xla_ops.barrier(tf.pad(spread, tf.stack([[0] * 4, tf.maximum(after, 0)], 1)))
    skipped = tf.maximum(-before, 0)
    views = (tf.slice(spread, skipped + offset, geometry.shape) for offset in geometry.offsets)
    return _weighted_sum(views, _taps(weights)[::-1])


@rule("DepthwiseConv2dNativeBackpropFilter", finding="", when=_small_depthwise_filter)
def sum_shifted_products(op: Op, x: tf.Tensor, shape: tf.Tensor, grad: tf.Tensor) -> tf.Tensor:
    sums = [tf.reduce_sum(view * grad, [0, 1, 2]) for view in _Geometry(op, tf.shape(x)).views(x)]
    return tf.reshape(tf.stack(sums), op.facts)


def _pointwise_filter(site: Site) -> tuple[int, ...] | None:
    node, shape = site.node, _filter_on_a_cpu(site)
    images = Value(node) if node.op.endswith("Input") else node.inputs[0]
    is_pointwise = shape and images.shape.rank == 4 and shape[:3] == (1, 1, images.shape[3])
    return shape if is_pointwise and node.attrs["padding"].s != b"EXPLICIT" else None


@rule("Conv2DBackpropFilter", finding="", when=_pointwise_filter)
def multiply_pixel_rows(op: Op, x: tf.Tensor, shape: tf.Tensor, grad: tf.Tensor) -> tf.Tensor:
    _, down, across, _ = op.attr("strides")
    rows = [tf.reshape(each, [-1, dimensions(each)[3]]) for each in (x[:, ::down, ::across], grad)]
    return tf.reshape(tf.matmul(*rows, transpose_a=True), op.facts)


def _unstrided_pointwise_filter(site: Site) -> tuple[int, ...] | None:
    is_unstrided = set(site.node.attrs["strides"].list.i) == {1}
    return _pointwise_filter(site) if is_unstrided else None


@rule("Conv2D", finding="", when=_unstrided_pointwise_filter)
def mix_channels(op: Op, x: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    return _times(x, weights[0, 0])


@rule("Conv2DBackpropInput", finding="", when=_unstrided_pointwise_filter)
def unmix_channels(op: Op, shape: tf.Tensor, weights: tf.Tensor, grad: tf.Tensor) -> tf.Tensor:
    return _times(grad, tf.transpose(weights[0, 0]))


def _times(images: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
    rows = tf.reshape(images, [-1, matrix.shape[0]]) @ matrix
    return tf.reshape(rows, [*dimensions(images)[:3], matrix.shape[1]])
