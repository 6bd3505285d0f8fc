"""Image resizing, one axis at a time: each new row is a weighted sum of a few old ones."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from keras_xla_guard._compat import xla_ops
from keras_xla_guard._rewrite.registry import Op, Site, rule
from keras_xla_guard._rewrite.rules._shared import (
    computes_on_data,
    dimensions,
    round_half_away,
    unfused,
    widened,
)
from keras_xla_guard._rewrite.templates import Declined, require

# The plain bicubic kernel knows its weights at this many steps between two pixels.
_STEPS = 1024
# For each new row, an old row and its weight. Without a weight, the row is copied.
Tap = tuple[tf.Tensor, Any]


def _positions(op: Op, old: Any, new: Any) -> tf.Tensor:
    """Where each new row lies among the old ones, to the plain kernel's last bit."""
    aligns, is_centred = op.attr("align_corners"), op.attr("half_pixel_centers")
    if aligns and is_centred:
        raise Declined("it aligns both corners and centres")
    require((old > 0) & (old < 2**24))
    ends = tf.cast(new > 1, tf.int32) if aligns else 0
    # XLA's float32 division by a constant is not correctly rounded.
    scale = tf.cast(tf.cast(old - ends, tf.float64) / tf.cast(new - ends, tf.float64), tf.float32)
    return unfused((tf.cast(tf.range(new), tf.float32) + 0.5 * is_centred) * scale)


def _cubic_table(slope: float) -> np.ndarray:
    """The weights of the four neighbours, for each step."""
    distance = np.abs(np.arange(_STEPS + 1)[:, None] / _STEPS - np.arange(-1, 3))
    near = (slope + 2) * distance**3 - (slope + 3) * distance**2 + 1
    far = slope * (distance - 1) * (distance - 2) ** 2
    return np.where(distance <= 1, near, far).astype(np.float32)


def _taps(op: Op, old: Any, new: Any) -> list[Tap]:
    place, is_centred = _positions(op, old, new), op.attr("half_pixel_centers")
    if "Nearest" in op.type:
        nearest = round_half_away(place) if op.attr("align_corners") else tf.floor(place)
        return [(tf.minimum(tf.cast(nearest, tf.int32), old - 1), None)]
    place -= 0.5 * is_centred
    start = tf.floor(place)
    step = tf.cast(tf.round((place - start) * _STEPS), tf.int32)
    weights = tf.gather(_cubic_table(-0.5 if is_centred else -0.75), step)
    wanted = tf.cast(start, tf.int32)[:, None] + tf.range(-1, 3)
    rows = tf.minimum(tf.maximum(wanted, 0), old - 1)
    if is_centred:
        # This form shares out the weight of a row beyond the edge. The other repeats the edge.
        weights = tf.where(tf.equal(rows, wanted), weights, 0.0)
        weights /= tf.reduce_sum(weights, 1, keepdims=True)
    return [(rows[:, each], weights[:, each]) for each in range(4)]


def _weighted(x: tf.Tensor, weights: Any, axis: int) -> tf.Tensor:
    if weights is None:
        return x
    return x * tf.reshape(tf.cast(weights, x.dtype), [-1] + [1] * (3 - axis))


@rule("ResizeBicubic")
def gather_rows_and_columns(op: Op, images: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    images = tf.cast(tf.ensure_shape(images, [None] * 4), tf.float32)
    shape = dimensions(images)
    require((size > 0) & (shape[3] > 0))
    for axis in (1, 2):
        taps = _taps(op, shape[axis], tf.maximum(size[axis - 1], 1))
        # Or XLA works out each old pixel anew for every new one that it goes into.
        images = xla_ops.barrier(images)
        parts = [_weighted(tf.gather(images, rows, axis=axis), w, axis) for rows, w in taps]
        images = sum(parts[1:], parts[0])
    return images


@rule("ResizeBilinear", finding="", when=computes_on_data)
def interpolate_between_neighbours(op: Op, images: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """In older releases XLA takes a product with all pixels, and one NaN spoils the whole image."""
    images = tf.cast(tf.ensure_shape(images, [None] * 4), tf.float32)
    shape = dimensions(images)
    require((size > 0) & (shape[3] > 0))
    # The plain kernel for a CPU copies an image that keeps its size.
    is_copied = tf.reduce_all(tf.equal(size, shape[1:3])) & (op.device_type == "CPU")
    for axis in (2, 1):
        place = _positions(op, shape[axis], tf.maximum(size[axis - 1], 1))
        place -= 0.5 * op.attr("half_pixel_centers")
        low, high = (
            tf.gather(
                images, tf.clip_by_value(tf.cast(rows, tf.int32), 0, shape[axis] - 1), axis=axis
            )
            for rows in (tf.floor(place), tf.math.ceil(place))
        )
        images = tf.where(
            is_copied, low, low + _weighted(high - low, place - tf.floor(place), axis)
        )
    return images


@rule("ResizeBilinearGrad", finding="", when=lambda site: site.obstacle is None)
def spread_only_finite_gradients(op: Op, grad: tf.Tensor, image: tf.Tensor) -> tf.Tensor:
    """XLA spreads a NaN further than plain, and passes off its float32 result as any type."""
    require(tf.math.is_finite(grad))
    wide = tf.raw_ops.ResizeBilinearGrad(
        grads=grad,
        original_image=tf.cast(image, tf.float32),
        align_corners=op.attr("align_corners"),
        half_pixel_centers=op.attr("half_pixel_centers"),
    )
    return tf.cast(wide, image.dtype)


def _copies_wide_numbers(site: Site) -> bool:
    dtype = site.node.dtypes[0]
    return computes_on_data(site) and dtype.is_integer and dtype.size >= 4


@rule("ResizeNearestNeighbor", finding="", when=_copies_wide_numbers)
def gather_nearest_pixels(op: Op, images: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """XLA takes the pixels through float32, which changes ids above 2^24."""
    shape = dimensions(tf.ensure_shape(images, [None] * 4))
    require(size > 0)
    for axis in (1, 2):
        ((rows, _),) = _taps(op, shape[axis], tf.maximum(size[axis - 1], 1))
        images = tf.gather(images, rows, axis=axis)
    return images


@rule("ResizeNearestNeighborGrad", "ResizeBicubicGrad")
def scatter_rows_and_columns(op: Op, grad: tf.Tensor, original: tf.Tensor) -> tf.Tensor:
    """`original` is the size of the image for nearest neighbours, and else the image itself."""
    if not op.attr("T").is_floating:
        raise Declined(f"it sums {op.attr('T').name}")
    size = original if "Nearest" in op.type else tf.shape(original)[1:3]
    grad = widened(tf.ensure_shape(grad, [None] * 4))
    shape = dimensions(grad)
    require(size > 0)
    for axis, swap in ((2, [2, 1, 0, 3]), (1, [1, 0, 2, 3])):
        old, leading = tf.maximum(size[axis - 1], 1), tf.transpose(grad, swap)
        parts = [
            tf.math.unsorted_segment_sum(_weighted(leading, weights, 0), rows, old)
            for rows, weights in _taps(op, old, shape[axis])
        ]
        grad = tf.transpose(tf.add_n(parts), swap)
    return tf.cast(grad, op.attr("T"))
