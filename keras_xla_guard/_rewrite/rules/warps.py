"""Projective image warps, as behind `RandomRotation`, `RandomZoom` and `RandomTranslation`."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from keras_xla_guard._rewrite.registry import Op, rule
from keras_xla_guard._rewrite.rules._shared import dimensions, round_half_away, unfused
from keras_xla_guard._rewrite.templates import Declined, require

# Up to here, float32 holds every whole number that the folding of a coordinate needs.
_FARTHEST = 2.0**22


def _periods(distance: tf.Tensor, period: Any) -> tf.Tensor:
    """In integers, because XLA turns a float division by a constant into an inexact product."""
    whole = tf.truncatediv(tf.cast(distance, tf.int32), tf.maximum(period, 1))
    return tf.cast(whole, tf.float32)


def _fold(place: tf.Tensor, size: Any, mode: str) -> tf.Tensor:
    """The coordinate that stands in for one outside the image."""
    if mode == "CONSTANT":
        return place
    length = tf.cast(size, tf.float32)
    if mode == "REFLECT":
        rest = tf.abs(place) - 2 * length * _periods(tf.abs(place), 2 * size)
        below = tf.where(rest > length, 2 * length - rest, rest - 1)
        above = tf.where(rest >= length, 2 * length - rest - 1, rest)
        place = tf.where(place < 0, below, above)
    elif mode == "WRAP":
        # The plain kernel counts periods of one pixel less than it then moves by.
        turns = _periods(tf.abs(place), size - 1)
        above = tf.where(place > length - 1, place - length * turns, place)
        place = tf.where(place < 0, place + length * (turns + 1), above)
    return tf.minimum(tf.maximum(place, 0.0), length - 1)


def _sources(transforms: tf.Tensor, size: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """For each output pixel: the row and column that it reads, and whether it has any."""
    row = tf.cast(tf.range(size[0]), tf.float32)[:, None]
    column = tf.cast(tf.range(size[1]), tf.float32)
    terms = [*tf.unstack(transforms[:, :, None, None], 8, axis=1), 1.0]
    x, y, depth = (
        unfused(terms[first] * column) + unfused(terms[first + 1] * row) + terms[first + 2]
        for first in (0, 3, 6)
    )
    is_finite = tf.not_equal(depth, 0)
    y, x = (tf.where(is_finite, each / depth, 0.0) for each in (y, x))
    require((tf.abs(y) < _FARTHEST) & (tf.abs(x) < _FARTHEST))
    return y, x, is_finite


def _read(images: tf.Tensor, y: tf.Tensor, x: tf.Tensor, fill: tf.Tensor) -> tf.Tensor:
    batch, height, width, channels = dimensions(images)
    y, x = tf.cast(y, tf.int32), tf.cast(x, tf.int32)
    is_inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    # One index into a list of pixels gathers much faster than three into the batch.
    index = (tf.range(batch)[:, None, None] * height + y) * width + x
    pixels = tf.reshape(images, [batch * height * width, channels])
    return tf.where(is_inside[..., None], tf.gather(pixels, tf.where(is_inside, index, 0)), fill)


def _blend(images: tf.Tensor, y: tf.Tensor, x: tf.Tensor, fill: tf.Tensor) -> tf.Tensor:
    def between(place: tf.Tensor, low: tf.Tensor, high: tf.Tensor) -> tf.Tensor:
        start = tf.floor(place)
        parts = [(start + 1 - place)[..., None] * low, (place - start)[..., None] * high]
        # An integer result is cut off, so that the last bit of the sum can change it by one.
        first, second = map(unfused, parts) if images.dtype.is_integer else parts
        return first + second

    def along(row: tf.Tensor) -> tf.Tensor:
        pair = (_read(images, row, tf.floor(x) + step, fill) for step in (0, 1))
        return between(x, *(tf.cast(each, tf.float32) for each in pair))

    return tf.cast(between(y, along(tf.floor(y)), along(tf.floor(y) + 1)), images.dtype)


@rule("ImageProjectiveTransformV2", "ImageProjectiveTransformV3")
def gather_warped_pixels(
    op: Op, images: tf.Tensor, transforms: tf.Tensor, size: tf.Tensor, *given: tf.Tensor
) -> tf.Tensor:
    """The gradient is the same op, with the inverse transforms."""
    method, mode = op.attr("interpolation"), op.attr("fill_mode", "CONSTANT")
    if method not in ("NEAREST", "BILINEAR"):
        raise Declined(f"it interpolates by {method}")
    if mode not in ("CONSTANT", "REFLECT", "WRAP", "NEAREST"):
        raise Declined(f"it fills by {mode}")
    images = tf.ensure_shape(images, [None] * 4)
    transforms = tf.ensure_shape(transforms, [None, None])
    batch, height, width, _ = dimensions(images)
    count = tf.shape(transforms)[0]
    require(tf.equal(count, 1) | tf.equal(count, batch))
    require(size > 0)
    require(tf.size(images, tf.int64) <= tf.int32.max)
    fill = tf.cast(given[0] if given else 0, images.dtype)
    y, x, is_finite = _sources(transforms, tf.maximum(size, 1))
    y, x = _fold(y, height, mode), _fold(x, width, mode)
    if method == "NEAREST":
        warped = _read(images, round_half_away(y), round_half_away(x), fill)
    else:
        warped = _blend(images, y, x, fill)
    return tf.where(is_finite[..., None], warped, fill)
