"""Turns small TensorFlow functions into graphs that can be spliced into another."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_xla_guard._compat import tf_internals
from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.ir import Graph, Value
from keras_xla_guard._trace.importer import import_graph


class Declined(Exception):
    """Raised, with the reason, by a rewrite that does not fit its op."""


class Operand(NamedTuple):
    """What a template may depend on of one input."""

    dtype: tf.DType
    shape: tuple[int | None, ...] | None
    # Its elements, if it is a constant.
    content: tuple[Any, ...] | None = None

    @classmethod
    def of(cls, value: Value, content: np.ndarray | None = None) -> Operand:
        if content is not None:
            return cls(value.dtype, content.shape, tuple(content.ravel().tolist()))
        return cls(value.dtype, None if value.shape.rank is None else tuple(value.shape.as_list()))


def require(condition: Any) -> None:
    """State what must hold at run time. A step in which it does not runs its region plain."""
    tf.raw_ops.Assert(condition=tf.reduce_all(condition), data=[0])


@functools.lru_cache(maxsize=2048)
def template(
    function: Callable[..., Any], operands: tuple[Operand, ...], leading: tuple[Hashable, ...] = ()
) -> Graph:
    """The graph of `function(*leading, *tensors)`. It is shared, so never change it."""
    graph = tf_internals.new_graph("template")
    with graph.as_default():
        graph.inputs = [tf.compat.v1.placeholder(each.dtype, each.shape) for each in operands]
        tensors = [
            tensor if each.content is None else tf.constant(each.content, each.dtype, each.shape)
            for tensor, each in zip(graph.inputs, operands, strict=True)
        ]
        results = function(*leading, *tensors)
        flat = [] if results is None else tf.nest.flatten(results)
        graph.outputs = [tf.convert_to_tensor(result) for result in flat]
    return import_graph(graph)


def splice(
    builder: Builder, function: Callable[..., Any], values: Sequence[Value], *leading: Hashable
) -> list[Value]:
    """Add the ops of `function(*leading, *values)`, and return its results."""
    operands = tuple(Operand.of(value) for value in values)
    return builder.inline(template(function, operands, leading), values)
