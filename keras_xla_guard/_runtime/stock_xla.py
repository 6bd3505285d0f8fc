"""Hands a step's traces to stock XLA when the guard leaves, so that it is not traced again."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from keras_xla_guard._compat import function_hooks
from keras_xla_guard._compat.function_hooks import TracedFunction
from keras_xla_guard._compat.tf_internals import FlatCall
from keras_xla_guard._graph import op_types
from keras_xla_guard._graph.ir import BRANCHES, LOOPS
from keras_xla_guard._trace.scan import scan


def can_take(function: Any) -> bool:
    """Whether each trace of the `tf.function` either calls XLA already, or can go to it whole."""
    return function_hooks.asks_for_xla(function) or all(
        scan(graph).largest_compiled > 1 or _compiles_whole(graph)
        for graph in function_hooks.traced_graphs(function)
    )


def call_of(function: TracedFunction, inputs: list[tf.Tensor]) -> FlatCall:
    """`inputs` are those of one call."""
    if function.is_compiled or not _compiles_whole(function.graph):
        return function.call
    count = function.argument_count
    captured = inputs[count:]

    @tf.function(jit_compile=True, reduce_retracing=True, autograph=False)
    def step(arguments: list[tf.Tensor]) -> list[tf.Tensor]:
        return function.call(arguments + captured)

    return lambda inputs: step(inputs[:count])


def _compiles_whole(graph: Any) -> bool:
    """TensorFlow traces loops and branches in another way for XLA. And Keras keeps the fetch of a
    batch, a missing input and the work of several devices outside it.
    """
    ops = scan(graph).op_counts
    if any(op in LOOPS or op in BRANCHES or op_types.is_pipeline(op) for op in ops):
        return False
    has_a_variant = any(each.dtype == tf.variant for each in graph.inputs)
    return not has_a_variant and not any(op.device for op in graph.get_operations())
