"""Asks plain TensorFlow what it does, where that depends on the release or on oneDNN."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_xla_guard._graph.definition import define
from keras_xla_guard._graph.function import Function
from keras_xla_guard._rewrite.templates import Operand, template


@functools.cache
def plain_result(
    function: Callable[..., tf.Tensor], dtype: tf.DType, *scalars: float, device: str = "CPU"
) -> float:
    """`function(*scalars)` in a graph on that device, after Grappler has optimized it."""
    graph = template(function, (Operand(dtype, ()),) * len(scalars))
    with tf.init_scope(), tf.device(device):
        (result,) = Function(define(graph, "question"))([tf.constant(x, dtype) for x in scalars])
        return float(np.asarray(result.numpy(), np.float64))
