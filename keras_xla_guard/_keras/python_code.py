"""Whether the user's own Python does the same in every call, so that one trace can stand for it.

It does if it only hands tensors to TensorFlow, to Keras and to its layers, and reads nothing but
values that `LayerState` watches.
"""

from __future__ import annotations

import builtins
import dis
import types
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from keras_xla_guard._compat.static_sizes import LIBRARIES

_PURE_MODULES = (*LIBRARIES, "math", "functools", "itertools", "operator")
_PURE_BUILTINS = frozenset(
    """abs all any bool dict enumerate float int len list map max min range reversed slice sorted
    sum super tuple zip AssertionError NotImplementedError TypeError ValueError""".split()
)
# With these, code can tell a trace from an eager call, or reaches out of the model.
_TELLING_NAMES = frozenset(
    """Variable environ executing_eagerly get_static_value inside_function numpy set_random_seed
    set_seed""".split()
)
_WRITES = ("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME")


class HasPythonState(Exception):
    """The message says what it does, as in "sets `count`"."""


def is_of_a_library(thing: Any) -> bool:
    """For a module, a class, a function, or else an instance."""
    is_named = isinstance(thing, type | types.FunctionType | types.BuiltinFunctionType)
    module = (thing if is_named else type(thing)).__module__ or ""
    module = thing.__name__ if isinstance(thing, types.ModuleType) else module
    if isinstance(thing, types.FunctionType):
        # A decorator copies the module's name from the function that it wraps.
        own = thing.__globals__.get("__name__", "")
        module = module if own.partition(".")[0] in _PURE_MODULES else own
    elif isinstance(thing, tf.types.experimental.Callable):
        return False
    return module.partition(".")[0] in _PURE_MODULES


def read_function(
    function: types.FunctionType, watch: Callable[[str, Callable[[], Any]], None]
) -> set[str]:
    """Gives `watch` each value that it takes from outside, as a name and a way to read it.

    Returns the names of the attributes that it uses. Raises `HasPythonState`.
    """
    attributes, outer = set[str](), function.__code__.co_freevars
    for step in _instructions(function.__code__):
        name = step.argval
        if step.opname in _WRITES or (step.opname == "STORE_DEREF" and name in outer):
            raise HasPythonState(f"{'imports' if 'IMPORT' in step.opname else 'sets'} `{name}`")
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            if name in _TELLING_NAMES:
                raise HasPythonState(f"uses `{name}`")
            attributes.add(name)
        elif step.opname == "LOAD_GLOBAL" and name in function.__globals__:
            watch(name, lambda name=name: function.__globals__.get(name))  # type: ignore[misc]
        elif (
            step.opname == "LOAD_GLOBAL" and hasattr(builtins, name) and name not in _PURE_BUILTINS
        ):
            raise HasPythonState(f"uses `{name}`")
    for name, cell in zip(outer, function.__closure__ or (), strict=True):
        if name != "__class__":
            watch(name, lambda cell=cell: cell.cell_contents)  # type: ignore[misc]
    watch("a default", lambda: function.__defaults__)
    watch("a default", lambda: function.__kwdefaults__)
    return attributes


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _instructions(inner)
