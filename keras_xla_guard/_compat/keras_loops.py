"""Reaches into Keras's own `fit`, `evaluate` and `predict`, without patching them.

The guard runs a copy of the method that finds other objects under some of its global names. What
the method has set up is read from its frame, when it asks for its step function.
"""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from keras_xla_guard._compat import keras_adapters
from keras_xla_guard._compat.keras_internals import is_trainer_file

# For each of Keras's loops, the word in the names of its hooks and of its step function.
MODES = {"fit": "train", "evaluate": "test", "predict": "predict"}


class Overlay:
    """A module, with other objects behind some of its names."""

    def __init__(self, module: Any, **own: Any) -> None:
        self._module = module
        vars(self).update(own)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def body_of(method: Any) -> Any:
    """The body of Keras's own `fit`, `evaluate` or `predict`, if `method` adds nothing to it."""
    # `keras-xla-guard run` has done its part once the model is guarded.
    method = method.__wrapped__ if getattr(method, "only_guards", False) else method
    body: Any = getattr(method, "__wrapped__", None)
    is_filter = getattr(method, "__code__", None) and method.__code__.co_name == "error_handler"
    is_keras = type(body) is types.FunctionType and is_trainer_file(body.__code__.co_filename)
    return body if is_filter and is_keras and body.__code__.co_name == body.__name__ else None


def method_from(body: Any, replacements: dict[str, Any]) -> Any:
    """Keras's method around that body, which finds the `replacements` among its globals."""
    return body.__globals__["traceback_utils"].filter_traceback(with_globals(body, replacements))


def with_globals(function: Any, replacements: dict[str, Any]) -> Any:
    """A copy of `function` that finds other objects under some of its module's names."""
    # Shared, so that a warning that shows once still does.
    function.__globals__.setdefault("__warningregistry__", {})
    names = {**function.__globals__, **replacements}
    copy = types.FunctionType(
        function.__code__, names, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__, copy.__qualname__ = function.__kwdefaults__, function.__qualname__
    return copy


def data_and_callbacks(
    model: Any, mode: str, depth: int, past_wrappers: bool
) -> tuple[Any, Any] | None:
    """A running loop's object that counts its batches, and its `CallbackList`.

    The loop is `depth` frames above the caller or, with `past_wrappers`, any further number.
    None if there is no such loop, or if it has not made both yet.
    """
    frame: Any = sys._getframe(depth + 1)
    if frame.f_code.co_name == "_get_test_function_runner":  # Keras 2 asks through this helper.
        frame = frame.f_back
    while MODES.get(frame.f_code.co_name) != mode or not is_trainer_file(frame.f_code.co_filename):
        frame = frame.f_back
        if frame is None or not past_wrappers:
            return None
    adapter, names = keras_adapters.adapter_for(model), frame.f_locals
    if not isinstance(names["callbacks"], adapter.api.callbacks.CallbackList):
        return None
    data = names.get(adapter.data_variable)
    return None if data is None else (data, names["callbacks"])


def replacements_for_results(
    names: Mapping[str, Any], on_leaf: Callable[..., Any], join: Callable[..., Any]
) -> dict[str, Any]:
    """What `predict`, whose globals are `names`, is to use so that the guard keeps its results.

    Where Keras would call `function(leaf)` in mapping over results, it calls
    `on_leaf(function, leaf)`. Where it would call `concat(batches)`, it calls
    `join(concat, batches)`, which may return an array.
    """
    is_keras_3 = "convert_to_np_if_not_ragged" in names
    nest = names["tree"] if is_keras_3 else names["tf"].nest

    def map_structure(function: Callable[[Any], Any], structure: Any) -> Any:
        return nest.map_structure(functools.partial(on_leaf, function), structure)

    def to_numpy(joined: Any) -> Any:
        if isinstance(joined, np.ndarray):
            return joined
        return names["convert_to_np_if_not_ragged"](joined)

    own_nest = Overlay(nest, map_structure=map_structure)
    if is_keras_3:
        own = {"tree": own_nest, "convert_to_np_if_not_ragged": to_numpy}
    else:
        own = {"tf": Overlay(names["tf"], nest=own_nest)}
    concat = functools.partial(join, names["potentially_ragged_concat"])
    return {**own, "potentially_ragged_concat": concat}
