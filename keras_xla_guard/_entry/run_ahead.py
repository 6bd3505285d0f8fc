"""Makes steps of a running Keras loop before it asks for them, where nothing can tell."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf

from keras_xla_guard._compat import keras_internals
from keras_xla_guard._compat.shortcuts import Shortcut
from keras_xla_guard._entry.batch_hooks import BatchHooks
from keras_xla_guard._entry.batches import Batch, BatchQueue, can_be_read_ahead
from keras_xla_guard._run.guarded_function import GuardedFunction
from keras_xla_guard._run.merger import Upcoming

_STEADY_REPEATS = 8


@dataclasses.dataclass
class _Repeats:
    """Finds the kind of batch that comes many times in a row, since only such steps can merge."""

    steady: Hashable = None
    latest: Hashable = None
    count: int = 0

    def note(self, kind: Hashable) -> None:
        self.latest, self.count = kind, self.count + 1 if kind == self.latest else 1
        if self.count == _STEADY_REPEATS:
            self.steady = kind


_repeats: weakref.WeakKeyDictionary[GuardedFunction, _Repeats] = weakref.WeakKeyDictionary()


class RunAhead:
    def __init__(
        self, loop: keras_internals.Loop, hooks: BatchHooks, guard: GuardedFunction, function: Any
    ) -> None:
        """`function` is what the loop calls, unless the user has put another in its place."""
        # Weakly, so that the model does not keep a finished loop and its data.
        self._hooks, self._epochs = weakref.ref(hooks), weakref.ref(loop.epoch_iterator)
        self._model, self._function = weakref.proxy(loop.model), weakref.ref(function)
        self._guard, self._name = guard, f"{guard.step.name}_function"
        self._repeats = _repeats.setdefault(guard, _Repeats())
        self._keeps_every_result = loop.method == "predict"
        self._stop_flag = keras_internals.STOP_FLAGS[loop.method]

    @functools.cached_property
    def _can_read_ahead(self) -> bool:
        return can_be_read_ahead(keras_internals.dataset_of(self._epochs()))

    def offer(
        self, batch: Batch, queue: BatchQueue, find_shortcut: Callable[[], Shortcut | None]
    ) -> None:
        """May run the step of `batch`, which `queue` has just given, and some of those after it."""
        hooks = self._hooks()
        if hooks is None or (step := hooks.take_unwatched_step()) is None:
            return
        if batch.result is None:
            self._repeats.note(batch.kind)
            if batch.kind == self._repeats.steady and (shortcut := find_shortcut()):
                self._run(step, batch, queue, shortcut)
        hooks.has_later_logs = batch.has_later_result

    def _run(self, step: int, first: Batch, queue: BatchQueue, shortcut: Shortcut) -> None:
        model = self._model
        if getattr(model, self._name) is not self._function() or model.steps_per_execution != 1:
            return
        # Keras reads the flag only after a step, so one that is set already leaves just this step.
        if getattr(model, self._stop_flag, False):
            return

        def batches(most: int) -> list[Batch]:
            return [first, *(queue.peek(first.kind, most - 1) if self._can_read_ahead else ())]

        def arguments(most: int) -> list[list[tf.Tensor]]:
            return [shortcut.arguments(batch.tensors) for batch in batches(most)]

        steps = keras_internals.steps_left_in_epoch(self._epochs(), step)
        upcoming = Upcoming(steps, arguments, self._keeps_every_result)
        inputs = shortcut.arguments(first.tensors) + shortcut.captured
        if not (results := self._guard.run_ahead(shortcut.name, inputs, upcoming)):
            return
        *earlier, last = batches(len(results))
        last.result = shortcut.pack(results[-1])
        for batch, outputs in zip(earlier, results, strict=False):
            batch.has_later_result = not self._keeps_every_result
            batch.result = last.result if batch.has_later_result else shortcut.pack(outputs)
