"""Traces the step of a model, or a function, in a `tf.function` that nobody else holds."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from keras_xla_guard._compat import dry_calls, function_hooks
from keras_xla_guard._trace.layers import noting_layers


@dataclasses.dataclass(frozen=True)
class TracedStep:
    concrete: Any
    # One for each input of its graph.
    inputs: list[tf.Tensor]


def trace_model(model: Any, step: str, examples: tuple[Any, ...]) -> TracedStep:
    """`examples` are the parts of one batch, as tensors."""
    batch = examples[0] if len(examples) == 1 else examples
    if step != "predict":
        dry_calls.build_as_keras_does(model, batch)

    # Keras keeps AutoGraph out of its steps too.
    @tf.autograph.experimental.do_not_convert
    def run_step(data: Any) -> Any:
        method = getattr(model, f"{step}_step")
        return method(data) if step == "predict" else model.distribute_strategy.run(method, (data,))

    # A bare tuple would be read as (x, y).
    is_ambiguous = len(examples) == 1 and isinstance(batch, tuple | list)
    return trace_call(tf.function(run_step), ((batch,) if is_ambiguous else batch,))


def trace_function(function: Any, examples: tuple[Any, ...], tracing: dict[str, Any]) -> TracedStep:
    """`tracing` holds arguments of `tf.function`."""
    if function_hooks.has_python_source(function):
        tracing = {**function_hooks.function_arguments(function), **tracing}
        return trace_call(tf.function(function.python_function, **tracing), examples)
    if not isinstance(function, tf.types.experimental.Callable):
        return trace_call(tf.function(function, **tracing), examples)
    positional, named = getattr(function, "structured_input_signature", None) or ((), {})

    def call(*arguments: Any) -> Any:
        if positional or not named:
            return function(*arguments)
        # The signatures of a SavedModel take only keywords.
        if len(arguments) == 1 and isinstance(arguments[0], Mapping):
            return function(**arguments[0])
        if len(arguments) == len(named) == 1:
            return function(**{next(iter(named)): arguments[0]})
        raise TypeError(f"This signature takes one dict with the keys {sorted(named)}.")

    return trace_call(tf.function(call, **{"autograph": False, **tracing}), examples)


def trace_call(function: Any, arguments: tuple[Any, ...]) -> TracedStep:
    function_hooks.around_tracing(function, noting_layers, lambda finding: None)
    concrete = function.get_concrete_function(*arguments)
    return TracedStep(concrete, dry_calls.flat_inputs(function, concrete, arguments))
