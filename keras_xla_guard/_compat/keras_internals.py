"""The private names of Keras's models, and of the step functions that it makes for them."""

from __future__ import annotations

import contextlib
import inspect
import sys
import threading
import types
from collections.abc import Iterator
from types import FrameType
from typing import Any

import tensorflow as tf

from keras_xla_guard._compat import keras_adapters
from keras_xla_guard._compat.function_hooks import FunctionType
from keras_xla_guard._compat.keras_objects import closed_over

_TRAINER_FILES = tuple(each.trainer_file for each in keras_adapters.ADAPTERS)
# Several threads may start `predict` at once, and `jit_compile_off` must not overlap.
making_functions = threading.RLock()


@contextlib.contextmanager
def jit_compile_off(model: Any) -> Iterator[None]:
    """Make Keras build plain functions. The public setter would refuse to put True back."""
    with making_functions:
        before = getattr(model, "_jit_compile", None)
        object.__setattr__(model, "_jit_compile", False)
        try:
            yield
        finally:
            object.__setattr__(model, "_jit_compile", before)


def layer_names(model: Any) -> set[str]:
    return {layer.name for layer in model._flatten_layers()}


def keras_2_layers_in(model: Any) -> list[Any]:
    """Those that a Keras 3 model holds, and does not know of."""
    found: list[Any] = []
    pending = [each for layer in model._flatten_layers() for each in vars(layer).values()]
    seen: set[int] = set()
    for each in pending:
        if id(each) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, dict | list | tuple):
            pending += each.values() if isinstance(each, dict) else each
        elif isinstance(each, keras_adapters.layer_types()) and keras_adapters.is_of_keras_2(each):
            found.append(each)
    return found


def symbolic_inputs(model: Any) -> Any:
    """Those of a functional or sequential model, nested as it takes them, or else None."""
    inputs = getattr(model, "inputs", None)
    if not inputs:
        return None
    # `input` has the structure, which may be a dict. A Sequential may lack it.
    try:
        return model.input
    except (AttributeError, ValueError):
        return inputs[0] if len(inputs) == 1 else inputs


def declared_inputs(model: Any) -> Any:
    """As `symbolic_inputs`, with a spec for each."""
    inputs, spec_of = symbolic_inputs(model), keras_adapters.adapter_for(model).spec_of
    return None if inputs is None else tf.nest.map_structure(spec_of, inputs)


def layers_being_called() -> list[Any]:
    """Outermost first."""
    layers: dict[int, Any] = {}
    frame: FrameType | None = sys._getframe(1)
    kinds = keras_adapters.layer_types()
    while frame is not None:
        # In older releases AutoGraph converts Keras 2's own code, and so renames it.
        if frame.f_code.co_name in ("__call__", "tf____call__"):
            layer = frame.f_locals.get("self")
            if isinstance(layer, kinds):
                layers.setdefault(id(layer), layer)
        frame = frame.f_back
    return list(reversed(layers.values()))


def tf_functions_in(step_function: Any) -> list[Any]:
    """Keras wraps its `tf.function`s in Python closures, differently in each release."""
    reached = {id(step_function): step_function}
    pending = [step_function]
    for current in pending:
        if isinstance(current, FunctionType):
            inner = [current.python_function]
        else:
            inner = closed_over(current)
        for each in inner:
            if isinstance(each, types.FunctionType | FunctionType) and id(each) not in reached:
                reached[id(each)] = each
                pending.append(each)
    return [each for each in pending if isinstance(each, FunctionType)]


def is_trainer_file(filename: str) -> bool:
    return filename.replace("\\", "/").endswith(_TRAINER_FILES)


def is_made_by_keras(step_function: Any) -> bool:
    """False for a script's own wrapper around it."""
    is_traced = isinstance(step_function, FunctionType)
    function = inspect.unwrap(step_function.python_function) if is_traced else step_function
    return type(function) is types.FunctionType and is_trainer_file(function.__code__.co_filename)


def feeds_steps(filename: str, function: str) -> bool:
    return is_trainer_file(filename) and function not in ("train_step", "test_step", "predict_step")


def has_own_strategy(model: Any) -> bool:
    """Whether the model was made in the scope of a `tf.distribute` strategy."""
    names = "_distribute_strategy", "_distribution_strategy"  # Of Keras 3, and of Keras 2.
    return any(getattr(model, name, None) for name in names)


def asked_for_xla(model: Any) -> bool:
    """Also where Keras has switched it off since."""
    config = getattr(getattr(model, "_compile_config", None), "config", None) or {}
    return config.get("jit_compile") is True
