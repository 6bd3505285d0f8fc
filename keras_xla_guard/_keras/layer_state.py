"""All the Python values that a model's `call` may read, so that a change in any is noticed."""

from __future__ import annotations

import dataclasses
import enum
import functools
import itertools
import operator
import types
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_xla_guard._compat import keras_adapters, keras_calls
from keras_xla_guard._keras.python_code import HasPythonState, is_of_a_library, read_function

_CONSTANTS = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    np.generic,
    np.dtype,
    enum.Enum,
    slice,
    range,
    type(...),
    tf.DType,
    tf.TensorShape,
    tf.Tensor,
    tf.Variable,
)
# What Keras calls on a layer, and the attributes of its own layers that no call uses.
_ENTRIES = ("__call__", "call", "compute_mask")
_ONLY_FOR_WEIGHTS = ("initializer", "constraint", "kernel_regularizer", "bias_regularizer")


class LayerState:
    """Raises `HasPythonState`, with the layer's name, for code that a trace cannot stand for."""

    def __init__(self, model: Any) -> None:
        self.layers = keras_calls.layers_of(model)
        self._seen: dict[Hashable, Any] = {}
        # Live views of dicts and lists, and single values such as globals, each with its layer.
        self._views: list[tuple[Any, Iterable[Any]]] = []
        self._readers: list[tuple[Any, Callable[[], Any]]] = []
        self._readers += [(model, each) for each in keras_calls.global_settings(model)]
        self._attributes: list[tuple[Any, dict[str, Any], dict[str, Any]]] = []
        # The attributes that the user's code reads. It may read them off any layer.
        self._used, known = set[str](), -1
        while known < len(self._used):
            known = len(self._used)
            for layer in self.layers:
                try:
                    self._add_layer(layer)
                except HasPythonState as reason:
                    raise HasPythonState(f"The layer {layer.name!r} {reason}.") from None
        self._live: list[Iterable[Any]] = [vars_.values() for _, vars_, _ in self._attributes]
        self._live += [view for _, view in self._views]
        self._contents = [list(view) for _, view in self._views]
        self._values = [read() for _, read in self._readers]
        self._all = list(itertools.chain.from_iterable(self._live))

    def changed_layer(self) -> Any:
        """The first whose state is no longer the same, or else None."""
        for (layer, read), value in zip(self._readers, self._values, strict=True):
            if read() is not value:
                return layer
        now = list(itertools.chain.from_iterable(self._live))
        if _are_identical(now, self._all):
            return None
        for (layer, view), before in zip(self._views, self._contents, strict=True):
            if not _are_identical(list(view), before):
                return layer
        for layer, live, kept in self._attributes:
            watched = _watched(live)
            if watched.keys() != kept.keys() or not all(
                _is_same(watched[k], kept[k]) for k in kept
            ):
                return layer
        self._all = now  # Only Keras's bookkeeping has changed, as in `fit`.
        return None

    def _is_new(self, thing: Any, *how: Any) -> bool:
        is_new = (id(thing), *how) not in self._seen
        self._seen[(id(thing), *how)] = thing
        return is_new

    def _add_layer(self, layer: Any) -> None:
        own, self._layer = vars(layer), layer
        if self._is_new(layer):
            self._attributes.append((layer, own, _watched(own)))
        if not getattr(own.get("call"), "is_guards", "call" not in own):
            raise HasPythonState("has had its `call` replaced")
        if ignored := self._used.intersection(own, keras_calls.UNWATCHED):
            raise HasPythonState(f"uses `{min(ignored)}`, which the guard cannot watch")
        self._add_methods(layer)
        for name, value in _watched(own).items():
            is_called = callable(value) and not name.endswith(_ONLY_FOR_WEIGHTS)
            if name != "call":
                self._add(name, value, is_called or name in self._used)

    def _add_methods(self, layer: Any) -> None:
        """The user's own, as far as Keras or the user's other code calls them."""
        *classes, _ = [each for each in type(layer).__mro__ if not is_of_a_library(each)]
        if not classes:
            return
        # A layer of Keras's that the user has extended may call any method that it adds.
        base = next(each for each in type(layer).__mro__ if is_of_a_library(each))
        added = set(dir(base)).difference(dir(keras_adapters.adapter_for(layer).api.Model))
        for kind, name in itertools.product(classes, {*_ENTRIES, *added, *self._used}):
            if name in vars(kind) and self._is_new(kind, name):
                self._readers.append((layer, functools.partial(vars(kind).get, name)))
                member = vars(kind)[name]
                self._add(
                    name, getattr(member, "fget", None) or getattr(member, "__func__", member), True
                )

    def _watch(self, name: str, read: Callable[[], Any]) -> None:
        self._readers.append((self._layer, read))
        self._add(name, read(), True)

    def _add(self, name: str, value: Any, is_used: bool) -> None:
        """`is_used` says that the user's code reads it, or that a layer may call it."""
        if isinstance(value, _CONSTANTS) or not self._is_new(value, is_used):
            return
        if isinstance(value, keras_adapters.layer_types()):
            # Such as the functional model inside a Sequential, or a global one.
            known = set(map(id, self.layers))
            if is_used and id(value) not in known:
                self.layers += [
                    each for each in keras_calls.layers_of(value) if id(each) not in known
                ]
            return
        if isinstance(value, Mapping | list | set | tuple | frozenset):
            value = getattr(value, "__wrapped__", value)  # TensorFlow tracks a dict by a proxy.
            items = value.values() if isinstance(value, Mapping) else value
            self._views.append((self._layer, items))
            for item in list(items):
                self._add(name, item, is_used)
        elif isinstance(value, functools.partial):
            self._add(name, (value.func, value.args, value.keywords), is_used)
        elif isinstance(value, types.MethodType) and is_used:
            self._add(name, (value.__self__, value.__func__), True)
        elif is_of_a_library(value):
            if isinstance(value, keras.Variable) or type(value).__name__.endswith("Config"):
                self._attributes.append((self._layer, vars(value), _watched(vars(value))))
        elif is_used and isinstance(value, types.FunctionType):
            self._used |= read_function(value, self._watch)
        elif is_used and _only_holds_values(value):
            self._add(name, vars(value), True)
        elif is_used:
            raise HasPythonState(f"uses `{name}`, which the guard cannot watch")


def _only_holds_values(value: Any) -> bool:
    """As a namespace or a dataclass of settings does. Its attributes are watched in turn."""
    return isinstance(value, types.SimpleNamespace) or (
        dataclasses.is_dataclass(value)
        and not isinstance(value, type)
        and hasattr(value, "__dict__")
        and all(name.startswith("__") or name in vars(value) for name in dir(value))
    )


def _watched(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in attributes.items() if name not in keras_calls.UNWATCHED}


def _are_identical(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _is_same(first: Any, second: Any) -> bool:
    """A layer may set a number anew in each call."""
    is_simple = type(first) is type(second) and isinstance(first, int | float | str)
    return first is second or (is_simple and first == second)
