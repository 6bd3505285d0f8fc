"""Patches of images, as copies of their pixels."""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._rewrite.registry import Op, rule
from keras_xla_guard._rewrite.rules._shared import computes_floats, dimensions
from keras_xla_guard._rewrite.rules.pooling import Windows
from keras_xla_guard._rewrite.templates import require


@rule("ExtractImagePatches", finding="", when=computes_floats)
def gather_patches(op: Op, images: tf.Tensor) -> tf.Tensor:
    """XLA convolves with a filter of zeros and ones, which spreads a NaN over its whole patch."""
    sizes, strides, rates = (op.attr(name) for name in ("ksizes", "strides", "rates"))
    reaches = [(size - 1) * rate + 1 for size, rate in zip(sizes, rates, strict=True)]
    windows = Windows(reaches, strides, op.attr("padding"), [])
    shape = tf.stack(dimensions(tf.ensure_shape(images, [None] * 4)))
    counts = (shape - (reaches if windows.padding == "VALID" else 1)) // strides + 1
    require(counts > 0)
    counts = tf.maximum(counts, 0)
    images = tf.pad(images, tf.stack(windows.margins(shape, counts), 1))
    for axis in (2, 1):
        starts = tf.range(counts[axis]) * strides[axis]
        images = tf.gather(images, starts[:, None] + tf.range(sizes[axis]) * rates[axis], axis=axis)
    # From [image, patch row, row, patch column, column, channel].
    patches = tf.transpose(images, [0, 1, 3, 2, 4, 5])
    return tf.reshape(patches, [counts[0], counts[1], counts[2], sizes[1] * sizes[2] * shape[3]])
