"""The private TensorFlow and Keras names that it takes to set up a call without making it."""

from __future__ import annotations

import importlib
from typing import Any

import tensorflow as tf


def flat_inputs(
    function: Any, concrete: Any, arguments: tuple[Any, ...], named: Any = None
) -> list[tf.Tensor]:
    """The tensors that `concrete`, a trace of `function`, would get, and those it captures."""
    types = importlib.import_module(
        "tensorflow.python.eager.polymorphic_function.function_type_utils"
    )
    given = types.bind_function_inputs(
        arguments, named or {}, function._function_type, function._default_values
    )
    bound = types.canonicalize_function_inputs(given.args, given.kwargs, concrete.function_type)
    return [*concrete.function_type.unpack_inputs(bound), *concrete.captured_inputs]


def variable_spec(handle: tf.Tensor) -> tf.TensorSpec | None:
    """Of the contents, if the handle is known to be a variable's."""
    held: Any = getattr(getattr(handle, "_handle_data", None), "shape_and_type", ())
    return tf.TensorSpec(held[0].shape, held[0].dtype) if len(held) == 1 else None


def build_as_keras_does(model: Any, batch: Any) -> None:
    """Under a strategy, Keras makes a model's variables before it traces a step."""
    build = getattr(model, "_maybe_symbolic_build", None)
    if build is not None:
        build(data_batch=batch)
