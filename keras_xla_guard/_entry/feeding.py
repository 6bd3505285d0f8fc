"""Feeds batches to a Keras step with little Python, and several at a time where none is watched.

The loop still asks for each step in turn. For one that has already run, it gets the result at once.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from keras_xla_guard._compat import keras_internals
from keras_xla_guard._compat.iterators import BatchReader
from keras_xla_guard._compat.shortcuts import Shortcuts
from keras_xla_guard._entry import functions
from keras_xla_guard._entry.batch_hooks import BatchHooks
from keras_xla_guard._entry.batches import BatchQueue
from keras_xla_guard._entry.run_ahead import RunAhead
from keras_xla_guard._run.guarded_function import GuardedFunction


class StepFeeder:
    """Stands in for Keras's `train_function` or `test_function`."""

    def __init__(
        self, function: Any, shortcuts: Shortcuts, model: Any, guard: GuardedFunction
    ) -> None:
        self._function, self._shortcuts = function, shortcuts
        self._model, self._guard = model, guard
        # Weakly, so that an input pipeline ends with its job.
        self._queues: weakref.WeakKeyDictionary[Any, BatchQueue | None] = (
            weakref.WeakKeyDictionary()
        )
        self._run_ahead: RunAhead | None = None

    def serve(self, loop: keras_internals.Loop, hooks: BatchHooks | None) -> None:
        self._run_ahead = RunAhead(loop, hooks, self._guard, self) if hooks else None

    def __call__(self, iterator: Any) -> Any:
        queue = self._queue_of(iterator)
        is_left_to_keras = self._model.steps_per_execution != 1 or self._guard.options.is_off
        if is_left_to_keras or not (queue and queue.reader.is_usable):
            return self._function(iterator)
        batch, nest = queue.take(), queue.reader.batch_of
        find = functools.partial(self._shortcuts.named, batch.kind, batch.tensors, nest)
        if self._run_ahead:
            self._run_ahead.offer(batch, queue, find)
        if batch.result is not None:
            return batch.result
        if (shortcut := find()) is not None:
            return shortcut.call(batch.tensors)
        # Keras takes the batch from a Python iterator as it is.
        return self._function(iter([nest(batch.tensors)]))

    def _queue_of(self, iterator: Any) -> BatchQueue | None:
        try:
            return self._queues[iterator]
        except KeyError:
            reader = BatchReader.of(iterator)
            return self._queues.setdefault(iterator, BatchQueue(reader) if reader else None)
        except TypeError:  # Python's own iterators have no weak references.
            return None


def fed_directly(function: Any, model: Any, guard: GuardedFunction) -> Any:
    """What stands in for one of Keras's step functions."""
    shortcuts = functions.shortcuts_of(keras_internals.step_on_fetched_batch(function))
    return function if shortcuts is None else StepFeeder(function, shortcuts, model, guard)


def keras_function(function: Any) -> Any:
    return function._function if isinstance(function, StepFeeder) else function


def serve(loop: keras_internals.Loop, function: Any, hooks: BatchHooks | None) -> None:
    """`function` is the step function that `loop` is about to call."""
    if isinstance(function, StepFeeder):
        function.serve(loop, hooks)
    elif loop.method == "predict":
        guard, shortcuts = functions.guard_of(function), functions.shortcuts_of(function)
        merging = None
        if hooks and guard and shortcuts:
            merging = _Merging(RunAhead(loop, hooks, guard, function), shortcuts)
        keras_internals.wrap_iterators(loop, functools.partial(_quickly, merging))


class _Merging(NamedTuple):
    run_ahead: RunAhead
    shortcuts: Shortcuts


def _quickly(merging: _Merging | None, iterator: Any) -> Iterator[Any]:
    reader = BatchReader.of(iterator)
    if reader is None or not reader.is_usable:
        return iterator
    return _Predictions(iterator, BatchQueue(reader), merging)


class _Predictions:
    """`predict` fetches its batches itself, from any Python iterator, and passes each in a list."""

    def __init__(self, iterator: Any, queue: BatchQueue, merging: _Merging | None) -> None:
        self._iterator, self._queue, self._merging = iterator, queue, merging

    def __iter__(self) -> _Predictions:
        return self

    def __next__(self) -> Any:
        batch = self._queue.take()
        data = self._queue.reader.batch_of(batch.tensors)
        if self._merging:
            run_ahead, shortcuts = self._merging
            find = functools.partial(shortcuts.named, batch.kind, batch.tensors, lambda _: [data])
            run_ahead.offer(batch, self._queue, find)
            if batch.result is not None:
                shortcuts.answer_next_call([data], batch.result)
        return data
