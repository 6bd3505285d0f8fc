"""Notices a patch to a function of TensorFlow or Keras on which a model's trace depends."""

from __future__ import annotations

import operator
import sys
import types
from collections.abc import Iterable
from typing import Any

from keras_xla_guard._compat import keras_objects
from keras_xla_guard._graph.user_code import is_users
from keras_xla_guard._keras.transparency import Opaque, is_library_code


class Bindings:
    """Every name under which a library's module holds a function that has made one of the ops.

    Looking at all their names in each call would cost what the trace saves.
    """

    def __init__(self, frames: Iterable[Any]) -> None:
        """`frames` are those of the ops' stacks, inside the model. Raises `Opaque` for a patch."""
        functions = {(frame.name, frame.filename) for frame in frames}
        called = {name for name, _ in functions}
        self._namespaces: list[dict[str, Any]] = []
        self._names: list[str] = []
        for module_name, module in list(sys.modules.items()):
            if module is None or module_name.partition(".")[0] not in keras_objects.LIBRARIES:
                continue
            namespace = vars(module)
            # A patch that switches an activation or a draw off makes no op that could show it.
            takes_all = keras_objects.holds_kernels(module_name)
            for name, member in list(namespace.items()):
                is_called = type(member) is types.FunctionType and member.__name__ in called
                if is_called or (callable(member) and (takes_all or name in called)):
                    if not (isinstance(member, type) or is_library_code(member)):
                        raise Opaque(f"may call `{module_name}.{name}`, which has been replaced")
                    self._namespaces.append(namespace)
                    self._names.append(name)
        if patch := next((name for name, file in functions if is_users(file)), None):
            raise Opaque(f"calls `{patch}`, which is not Keras's")
        self._members = list(map(dict.get, self._namespaces, self._names))

    def hold(self) -> bool:
        members = map(dict.get, self._namespaces, self._names)
        return all(map(operator.is_, members, self._members))
