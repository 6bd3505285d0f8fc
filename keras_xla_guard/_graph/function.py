"""Registers a function's definition with TensorFlow's runtime, and calls it."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import tensorflow as tf

from keras_xla_guard._compat import tf_internals
from keras_xla_guard._compat.tf_internals import FlatCall
from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.definition import Definition
from keras_xla_guard._graph.ir import Node, Value


class Function:
    """A registered function. The runtime counts registrations, and drops it with the last."""

    def __init__(
        self, definition: Definition, *, optimized: bool = True, calls: Sequence[Function] = ()
    ) -> None:
        """`optimized` says whether Grappler runs. `calls` keeps the functions that it calls."""
        self.definition, self.name, self._calls = definition, definition.name, tuple(calls)
        self._optimized = optimized
        registered: list[str] = []
        weakref.finalize(self, _remove, registered).atexit = False
        for proto in definition.protos:
            tf_internals.add_function(proto)
            registered.append(proto.signature.name)
        count = len(definition.result_dtypes)
        self.call = tf_internals.function_caller(
            self.name, count, optimized and not definition.is_as_written
        )

    def __call__(self, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        return self.call(inputs)

    def call_node(self, builder: Builder, inputs: list[Value], after: Sequence[Node]) -> Node:
        return self.definition.call_node(builder, inputs, after, self._optimized)


def launcher(function: Function, device: str) -> FlatCall:
    """Runs a function of the compiled form in XLA. The caller keeps `function` alive."""
    return tf_internals.xla_caller(function.name, len(function.definition.result_dtypes), device)


def _remove(names: list[str]) -> None:
    for name in names:
        tf_internals.remove_function(name)
