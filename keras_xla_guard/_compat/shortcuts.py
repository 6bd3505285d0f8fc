"""Takes a repeated eager call of a `tf.function` straight to its trace.

`tf.function` binds, types and flattens its arguments and its variables anew in each call, which
takes longer than the whole step of a small model.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_xla_guard._call_keys import LITERALS, Irregular, key_of
from keras_xla_guard._compat.function_hooks import name_of

_PACKAGE = "tensorflow.python.eager.polymorphic_function"
_MOST_REMEMBERED = 1024
_EagerTensor = tf.__internal__.EagerTensor
_HANDLES = (tf.resource.as_datatype_enum, tf.variant.as_datatype_enum)


class Shortcut(NamedTuple):
    concrete: Any
    # For each input of the trace, its place among the call's tensors.
    places: list[int]
    captured: list[tf.Tensor]
    # The name under which TensorFlow has registered the trace.
    name: str
    # The key of each flat output, if the function returns a dict of tensors.
    names: list[str] | None
    # Nests flat outputs as the function returns them.
    pack_output: Callable[[list[tf.Tensor]], Any]

    def arguments(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        return [tensors[place] for place in self.places]

    def bind(self, tensors: list[tf.Tensor]) -> Callable[[], Any]:
        return functools.partial(self.concrete._call_flat, self.arguments(tensors), self.captured)

    def place_of(self, name: str) -> int | None:
        """Where that entry of the logs is among the flat outputs."""
        return self.names.index(name) if self.names and name in self.names else None


class Shortcuts:
    """Stands in for the `_call` of one `tf.function`, for calls with tensors alone."""

    def __init__(self, function: Any) -> None:
        self._function, self._call = function, function._call
        self._context, self._binding, self._tracing = (
            importlib.import_module(f"{_PACKAGE}.{name}")
            for name in ("function_context", "function_type_utils", "tracing_compilation")
        )
        calls = importlib.import_module(f"{_PACKAGE}.polymorphic_function")
        self._count_call = calls._frequent_tracing_detector_manager.called_without_tracing
        # Without a signature, `tf.function` takes an array as a tensor of the same type.
        self._converts_arrays = function.input_signature is None
        # The kinds of call that have come before, and so have their trace.
        self.seen: set[Hashable] = set()
        self._known: dict[Hashable, Shortcut | None] = {}
        # The same shortcuts, under the cheaper keys that callers of `named` have given.
        self._named: dict[Hashable, Shortcut] = {}

    def forget(self) -> None:
        """A new trace may fit an old kind of call more closely."""
        self._known.clear()
        self._named.clear()

    def named(
        self, kind: Hashable, tensors: list[tf.Tensor], nest: Callable[[list[tf.Tensor]], Any]
    ) -> Shortcut | None:
        """The shortcut for a call whose one argument is `nest(tensors)`, if there is one yet.

        `kind` stands for that argument's nesting, types and shapes. The shortcut takes `tensors` as
        they are, so that later calls need not nest them.
        """
        if tf.config.functions_run_eagerly():
            return None
        name = kind, self._context.make_function_context()
        shortcut = self._named.get(name)
        if shortcut is None and _are_distinct(tensors):
            nested: list[tf.Tensor] = []
            shortcut = self._known.get(self._key((nest(tensors),), {}, nested))
            if shortcut is not None:
                places = {id(tensor): place for place, tensor in enumerate(tensors)}
                own = [places[id(each)] for each in shortcut.arguments(nested)]
                shortcut = self._named[name] = shortcut._replace(places=own)
        if shortcut is not None:
            # Uncounted, the few calls that trace would draw TensorFlow's warning about retracing.
            self._count_call(self._function._key_for_call_stats)
        return shortcut

    def _key(self, args: Any, kwargs: Any, tensors: list[tf.Tensor]) -> Hashable:
        try:
            arguments = key_of((args, kwargs), _key_of_leaf, tensors)
            return arguments, self._context.make_function_context()
        except (Irregular, AttributeError):
            return None

    def bind(self, args: Any, kwargs: Any) -> Callable[[], Any]:
        """The call with these arguments. If it raises, the caller clears `seen`."""
        if self._converts_arrays and np.ndarray in map(type, args):
            args = tuple(map(_converted, args))
        tensors: list[tf.Tensor] = []
        key = self._key(args, kwargs, tensors)
        shortcut = self._known.get(key)
        # A tensor that is passed twice could stand for either place.
        if key in self.seen and key not in self._known and _are_distinct(tensors):
            shortcut = self._known[key] = self._find(args, kwargs, tensors)
        if shortcut is not None:
            return shortcut.bind(tensors)
        if len(self.seen) >= _MOST_REMEMBERED:
            self.seen.clear()
            self.forget()
        if key is not None:
            self.seen.add(key)
        return functools.partial(self._call, *args, **kwargs)

    def _find(self, args: Any, kwargs: Any, tensors: list[tf.Tensor]) -> Shortcut | None:
        """Looks the trace up as `tf.function` does. None leaves such calls to it for good."""
        function = self._function
        try:
            if not all(type(each) in LITERALS for each in function._default_values.values()):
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
        taken = [places[id(each)] for each in inputs]
        captured, keys = concrete.captured_inputs, _keys_of_outputs(concrete)
        return Shortcut(concrete, taken, captured, name_of(concrete), keys, signature.pack_output)


def _keys_of_outputs(concrete: Any) -> list[str] | None:
    outputs = concrete.structured_outputs
    is_flat = type(outputs) is dict and all(
        type(key) is str and isinstance(value, tf.TensorSpec | tf.Tensor)
        for key, value in outputs.items()
    )
    return sorted(outputs) if is_flat else None


def _converted(value: Any) -> Any:
    is_numeric = type(value) is np.ndarray and value.dtype.kind in "biuf"
    return tf.constant(value) if is_numeric else value


def _are_distinct(tensors: list[tf.Tensor]) -> bool:
    return len(set(map(id, tensors))) == len(tensors)


def _key_of_leaf(value: Any, tensors: list[tf.Tensor]) -> Hashable:
    """All that `tf.function` picks a trace by. Numbers are left to it, as it may convert them."""
    kind = type(value)
    if kind is _EagerTensor and (dtype := value._datatype_enum()) not in _HANDLES:
        tensors.append(value)
        return dtype, value._shape_tuple()
    if value is None or kind is bool or kind is str:
        return value
    raise Irregular
