"""What several families of rules need."""

from __future__ import annotations

import math
from typing import Any

import tensorflow as tf

from keras_xla_guard._rewrite.registry import Site, require_rank
from keras_xla_guard._rewrite.templates import Declined, require

# The most elements in a temporary that the plain kernel does without.
_LARGEST_TEMPORARY = 2**27


def computes_on_data(site: Site) -> bool:
    """Whether XLA takes the op, and its result can differ from that of the verified batch."""
    return site.obstacle is None and not all(each in site.knowledge for each in site.node.inputs)


def computes_floats(site: Site) -> bool:
    return site.node.inputs[0].dtype.is_floating and computes_on_data(site)


def computes_floats_on_a_cpu(site: Site) -> bool:
    return site.device_type == "CPU" and computes_floats(site)


def dimensions(x: tf.Tensor) -> list[Any]:
    """The size of each axis: an `int` where the trace knows it, and a tensor otherwise."""
    require_rank(x)
    return [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape)]


def rows_that_fit(rows: Any, *row_shape: Any) -> Any:
    """`rows`, if a temporary of this shape is affordable.

    If that shows only at run time, it is 0 otherwise: XLA allocates even when a check fails.
    """
    shape = (rows, *row_shape)
    if all(isinstance(size, int) for size in shape):
        if math.prod(shape) > _LARGEST_TEMPORARY:
            raise Declined("its rewrite would need too much memory")
        return rows
    fits = math.prod(tf.cast(size, tf.int64) for size in shape) <= _LARGEST_TEMPORARY
    require(fits)
    return rows * tf.cast(fits, tf.int32)


def checked_size(size: tf.Tensor) -> tf.Tensor:
    """A size given as an input. A bad one must fail a check rather than the compilation."""
    require((size >= 0) & (size <= tf.int32.max))
    return tf.maximum(tf.cast(size, tf.int32), 0)


def widened(x: tf.Tensor) -> tf.Tensor:
    """For long sums, which 16 bits cannot hold."""
    return tf.cast(x, tf.float32) if x.dtype in (tf.float16, tf.bfloat16) else x


def unfused(product: tf.Tensor) -> tf.Tensor:
    """Keeps XLA from fusing a product into the next sum, which would skip its rounding."""
    return tf.minimum(product, product.dtype.max)


def round_half_away(x: tf.Tensor) -> tf.Tensor:
    """As C rounds. `tf.round` sends a half to the even neighbour."""
    whole = tf.floor(tf.abs(x))
    return tf.sign(x) * (whole + tf.cast(tf.abs(x) - whole >= 0.5, x.dtype))
