"""Skips the batch hooks of a running Keras loop while no callback has any use for them.

For each batch, Keras converts the logs and hands them to another thread, which takes as long as a
small model's step. The loop itself is left to count, stop and end as it always does.
"""

from __future__ import annotations

import time
import types
import weakref
from typing import Any

import keras

from keras_xla_guard._compat import keras_internals
from keras_xla_guard._entry.predictions import join_batches

_MODES = {"fit": "train", "evaluate": "test", "predict": "predict"}
# With `save_freq="epoch"`, their batch hooks do nothing.
_SAVERS = (keras.callbacks.ModelCheckpoint, keras.callbacks.BackupAndRestore)


def skip_unused(loop: keras_internals.Loop) -> BatchHooks | None:
    """It changes the loop's own list of callbacks, and only until the loop ends."""
    callbacks, mode = loop.callbacks, _MODES[loop.method]
    if (kind := type(callbacks)) is not keras.callbacks.CallbackList:
        return None
    hooks = BatchHooks(callbacks, mode)
    named = hooks.by_name()
    is_unpatched = all(_is_written_in(getattr(kind, name), (kind,)) for name in named)
    if not (is_unpatched and vars(callbacks).keys().isdisjoint(named)):
        return None
    vars(callbacks).update(named)
    return hooks


class BatchHooks:
    def __init__(self, callbacks: Any, mode: str) -> None:
        self._callbacks, self._mode = weakref.proxy(callbacks), mode
        self._begin, self._end = f"on_{mode}_batch_begin", f"on_{mode}_batch_end"
        self._wants_begin = self._wants_end = True
        self._bar_interval: float | None = None
        self._next_redraw = 0.0
        # The latest batch and its logs, if the progress bar has not had them.
        self._unshown: tuple[int, Any] | None = None
        self._unwatched: int | None = None
        # Whether the present step has given the logs of a later one, which has run with it.
        self.has_later_logs = False

    def take_unwatched_step(self) -> int | None:
        """The number of the step that has just begun, if no hook will run until the epoch ends."""
        step, self._unwatched = self._unwatched, None
        return step

    def by_name(self) -> dict[str, Any]:
        hooks = {self._begin: self._batch_begin, self._end: self._batch_end}
        per_epoch = {"on_epoch_end": self._epoch_end} if self._mode == "train" else {}
        return {**hooks, **per_epoch, f"on_{self._mode}_end": self._loop_end}

    def _call(self, hook: str, *arguments: Any) -> None:
        getattr(keras.callbacks.CallbackList, hook)(self._callbacks, *arguments)

    def _batch_begin(self, batch: int, logs: Any = None) -> None:
        self.has_later_logs = False
        if batch == 0:
            self._next_redraw = 0.0
            self._look_at_callbacks()
        if self._wants_begin:
            self._call(self._begin, batch, logs)
            self._look_at_callbacks()
        self._unwatched = None if self._wants_begin or self._wants_end else batch

    def _batch_end(self, batch: int, logs: Any = None) -> None:
        if self._wants_end:
            self._unshown = None
            self._call(self._end, batch, logs)
            self._look_at_callbacks()
        elif self._bar_interval is not None and not self.has_later_logs:
            self._unshown = batch, logs
            if (now := time.perf_counter()) >= self._next_redraw:
                self._next_redraw = now + self._bar_interval
                self._show()

    def _show(self) -> None:
        unshown, self._unshown = self._unshown, None
        if unshown is not None:
            self._call(self._end, *unshown)

    def _epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._show()
        self._call("on_epoch_end", epoch, logs)

    def _loop_end(self, logs: Any = None) -> None:
        self._show()
        for name in self.by_name():
            delattr(self._callbacks, name)
        self._call(f"on_{self._mode}_end", logs)
        if self._mode == "predict":
            join_batches(keras_internals.predictions_of_caller())

    def _look_at_callbacks(self) -> None:
        """Any hook that runs may add hooks and other callbacks, so this follows each."""
        listed = self._callbacks.callbacks
        bars = [each for each in listed if type(each) is keras.callbacks.ProgbarLogger]
        intervals = [keras_internals.seconds_between_redraws(bar) for bar in bars]
        self._bar_interval = min((each for each in intervals if each is not None), default=None)
        self._wants_begin = any(self._has_a_use(each, self._begin) for each in listed)
        self._wants_end = None in intervals or any(
            self._has_a_use(each, self._end) for each in listed
        )

    def _has_a_use(self, callback: Any, hook: str) -> bool:
        kind = type(callback)
        saves_by_epoch = kind in _SAVERS and callback.save_freq == "epoch"
        is_known = saves_by_epoch or kind is keras.callbacks.ProgbarLogger
        owners = (keras.callbacks.Callback, *[kind] * is_known)
        # A training hook calls its older name by default.
        names = {hook, hook.replace("on_train", "on")}
        return not all(_is_written_in(getattr(callback, name, None), owners) for name in names)


def _is_written_in(method: Any, classes: tuple[type, ...]) -> bool:
    """False also for a method that was patched onto one of those classes."""
    function = method.__func__ if type(method) is types.MethodType else method
    module = function.__globals__.get("__name__") if type(function) is types.FunctionType else None
    return any(module == each.__module__ for each in classes)
