"""Takes a repeated eager call of a `tf.function` straight to its trace.

`tf.function` binds, types and flattens its arguments and its variables anew in each call, which
takes longer than the whole step of a small model.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import tensorflow as tf

_PACKAGE = "tensorflow.python.eager.polymorphic_function"
_MOST_REMEMBERED = 1024
_EagerTensor = tf.__internal__.EagerTensor
_HANDLES = (tf.resource.as_datatype_enum, tf.variant.as_datatype_enum)


class _Shortcut(NamedTuple):
    concrete: Any
    # For each input of the trace, its place among the call's tensors.
    places: list[int]
    captured: list[tf.Tensor]


class _Irregular(Exception):
    """An argument is not a tensor, None, or a built-in container of those."""


class Shortcuts:
    """Stands in for the `_call` of one `tf.function`, for calls with tensors alone."""

    def __init__(self, function: Any) -> None:
        self._function, self._call = function, function._call
        self._context, self._binding, self._tracing = (
            importlib.import_module(f"{_PACKAGE}.{name}")
            for name in ("function_context", "function_type_utils", "tracing_compilation")
        )
        # The kinds of call that have come before, and so have their trace.
        self._seen: set[Hashable] = set()
        self._known: dict[Hashable, _Shortcut | None] = {}
        # By the kinds that callers of `call_like` have named.
        self._named: dict[Hashable, _Shortcut] = {}
        # The shortcut that was taken last, and the ids of its inputs.
        self._latest: tuple[_Shortcut, list[int]] | None = None

    def forget(self) -> None:
        """A new trace may fit an old kind of call more closely."""
        self._known.clear()
        self._named.clear()

    def call_like(self, kind: Hashable, tensors: list[tf.Tensor], call: Callable[[], Any]) -> Any:
        """Returns `call()`, which only calls the function on `tensors` in a way that `kind` fixes.

        Once that has taken a shortcut, later calls of that kind leave out even `call`.
        """
        key = kind, self._context.make_function_context()
        shortcut = self._named.get(key)
        if shortcut is not None and not tf.config.functions_run_eagerly():
            inputs = [tensors[place] for place in shortcut.places]
            return shortcut.concrete._call_flat(inputs, shortcut.captured)
        self._latest = None
        result = call()
        self._name_latest(key, tensors)
        return result

    def _name_latest(self, key: Hashable, tensors: list[tf.Tensor]) -> None:
        latest, places = self._latest, {id(tensor): place for place, tensor in enumerate(tensors)}
        if latest is not None and len(places) == len(tensors) and places.keys() >= set(latest[1]):
            self._named[key] = latest[0]._replace(places=[places[each] for each in latest[1]])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors: list[tf.Tensor] = []
        try:
            key = _kind((args, kwargs), tensors), self._context.make_function_context()
        except (_Irregular, AttributeError):
            key = None
        shortcut = self._known.get(key)
        # A tensor that is passed twice could stand for either place.
        if key in self._seen and key not in self._known and _are_distinct(tensors):
            shortcut = self._known[key] = self._find(args, kwargs, tensors)
        if shortcut is not None:
            inputs = [tensors[place] for place in shortcut.places]
            self._latest = shortcut, list(map(id, inputs))
            return shortcut.concrete._call_flat(inputs, shortcut.captured)
        result = self._call(*args, **kwargs)
        if len(self._seen) >= _MOST_REMEMBERED:
            self._seen.clear()
            self.forget()
        if key is not None:
            self._seen.add(key)
        return result

    def _find(self, args: Any, kwargs: Any, tensors: list[tf.Tensor]) -> _Shortcut | None:
        """Looks the trace up as `tf.function` does. None leaves such calls to it for good."""
        function = self._function
        try:
            if not all(map(_is_fixed, function._default_values.values())):
                return None
            options = function._variable_creation_config
            if function._created_variables:
                options = function._no_variable_creation_config
            given = self._binding.canonicalize_function_inputs(
                args, kwargs, function._function_type, function._default_values, function._is_pure
            )
            concrete = self._tracing.trace_function(given.args, given.kwargs, options)
            # Anything else among the captures is worked out anew for each call.
            if any(type(each) is not _EagerTensor for each in concrete._captured_inputs):
                return None
            signature = concrete.function_type
            inputs = signature.unpack_inputs(signature.bind(*given.args, **given.kwargs))
        except (AttributeError, TypeError):
            return None
        places = {id(tensor): place for place, tensor in enumerate(tensors)}
        if not all(id(each) in places for each in inputs):
            return None
        return _Shortcut(concrete, [places[id(each)] for each in inputs], concrete.captured_inputs)


def _are_distinct(tensors: list[tf.Tensor]) -> bool:
    return len(set(map(id, tensors))) == len(tensors)


def _is_fixed(default: Any) -> bool:
    return default is None or type(default) in (bool, int, float, str)


def _kind(value: Any, tensors: list[tf.Tensor]) -> Hashable:
    """All that selects a trace for `value`, whose tensors are appended to `tensors`."""
    kind = type(value)
    if kind is _EagerTensor and (dtype := value._datatype_enum()) not in _HANDLES:
        tensors.append(value)
        return dtype, value._shape_tuple()
    if kind is tuple or kind is list:
        return kind, *[_kind(each, tensors) for each in value]
    if kind is dict and all(type(name) is str for name in value):
        return kind, *[(name, _kind(each, tensors)) for name, each in value.items()]
    if value is None or kind is bool or kind is str:
        return value
    raise _Irregular
