"""How long a Keras job is, and when it ends."""

from __future__ import annotations

import dis
import functools
import itertools
import types
import weakref
from collections.abc import Callable
from typing import Any

from keras_xla_guard._choose.budget import Outlook
from keras_xla_guard._compat import keras_adapters, keras_internals

_STOP_NAMES = frozenset(keras_internals.STOP_FLAGS.values())
_serials = itertools.count(1)
# By the job's list of callbacks, which its validation shares.
_jobs: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def outlook() -> Outlook:
    """For the step that the innermost running loop calls."""
    loops = keras_internals.running_loops()
    if not loops:
        return Outlook()
    inner, outer = loops[0], loops[-1]
    job = _jobs.get(outer.callbacks) or _jobs.setdefault(outer.callbacks, next(_serials))
    if inner.batches is None:
        return Outlook(job)
    epochs = min(
        [
            outer.epochs_left,
            *(_epochs_it_allows(each, outer.epochs_left) for each in outer.callbacks.callbacks),
        ]
    )
    steps = max(inner.batches * epochs - inner.batches_done, 0)
    per_call = keras_adapters.adapter_for(inner.model).steps_per_execution(inner.model)
    return Outlook(
        job, steps / per_call, is_exact=not any(map(_may_stop, outer.callbacks.callbacks))
    )


def _early_stopping_types() -> tuple[type, ...]:
    return tuple(each.api.callbacks.EarlyStopping for each in keras_adapters.in_use())


def _epochs_it_allows(callback: Any, planned: int) -> int:
    """How many more epochs are sure to run, the present one included."""
    if type(callback) in _early_stopping_types():
        return max(callback.patience - getattr(callback, "wait", 0), 1)
    return 0 if _may_stop(callback) else planned


def _may_stop(callback: Any) -> bool:
    if isinstance(callback, _early_stopping_types()):
        return True
    hooks = (each for each in vars(callback).values() if isinstance(each, types.FunctionType))
    kind: type = type(callback)
    return _class_may_stop(kind) or any(_code_may_stop(each.__code__) for each in hooks)


@functools.lru_cache(maxsize=256)
def _class_may_stop(kind: type) -> bool:
    """Keras's other callbacks stop a job only if it has failed."""
    own = (
        base
        for base in kind.__mro__
        if base.__module__.partition(".")[0] not in ("keras", "tf_keras")
    )
    methods = (each for base in own for name, each in vars(base).items() if name != "__init__")
    return any(
        _code_may_stop(each.__code__) for each in methods if isinstance(each, types.FunctionType)
    )


@functools.lru_cache(maxsize=1024)
def _code_may_stop(code: types.CodeType) -> bool:
    """A tuner's pruning raises an exception, and anything else sets one of the model's flags."""
    names = {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}
    raises = any(each.opname == "RAISE_VARARGS" for each in dis.get_instructions(code))
    return raises or not names.isdisjoint(_STOP_NAMES)


class _EndOfJob(keras_adapters.Callback):
    def __init__(self, method: str, callbacks: Any, action: Callable[[], None]) -> None:
        super().__init__()
        self._callbacks, self._action = weakref.ref(callbacks), action
        hook = {"fit": "on_train_end", "evaluate": "on_test_end", "predict": "on_predict_end"}[
            method
        ]
        setattr(self, hook, self._end)

    def _end(self, logs: Any = None) -> None:
        # The list may be the user's own.
        callbacks: Any = self._callbacks()
        callbacks.callbacks = [each for each in callbacks.callbacks if each is not self]
        self._action()


def at_end_of_job(model: Any, action: Callable[[], None]) -> None:
    """For the outermost running loop of `model`, if there is one that has no such action yet."""
    loops = [loop for loop in keras_internals.running_loops() if loop.model is model]
    listed = getattr(loops[-1].callbacks, "callbacks", None) if loops else None
    if listed is not None and not any(isinstance(each, _EndOfJob) for each in listed):
        end = _EndOfJob(loops[-1].method, loops[-1].callbacks, action)
        loops[-1].callbacks.callbacks = [*listed, end]
