"""One running call of `fit`, `evaluate` or `predict`: how far it is, and its hooks."""

from __future__ import annotations

import collections
import functools
import itertools
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_xla_guard._faults import contain
from keras_xla_guard._keras import hooks
from keras_xla_guard._keras.clock import Clock
from keras_xla_guard._keras.generations import Generation
from keras_xla_guard._keras.hooks import Need, Policy
from keras_xla_guard._keras.sources import ArraySource, Batches
from keras_xla_guard._report.findings import Finding
from keras_xla_guard._report.time_spent import TimeSpent
from keras_xla_guard._schedule.events import Outlook

# For each of Keras's loops: the word in the names of its hooks and its function, and its stop flag.
MODES = {"fit": "train", "evaluate": "test", "predict": "predict"}
_METHODS = {mode: method for method, mode in MODES.items()}
_STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}
# A progress bar redraws no more often.
_SECONDS_BETWEEN_DRAWS = 0.05
_serials = itertools.count(1)
# By the list of callbacks, which a validation shares with its `fit`.
_fits: weakref.WeakValueDictionary[int, Job] = weakref.WeakValueDictionary()


class Job:
    def __init__(
        self,
        model: Any,
        mode: str,
        data: Any,
        callbacks: Any,
        generation: Generation,
        note: Callable[[Finding], object],
    ) -> None:
        """`data` is Keras's object that counts the batches."""
        self.model, self.mode, self.note = model, mode, note
        self._data, self._callbacks, self._generation = data, callbacks, generation
        self.fit = _fits.get(id(callbacks)) if mode != "train" else None
        self.serial: int = self.fit.serial if self.fit else next(_serials)
        self.clock: Clock = self.fit.clock if self.fit else Clock()
        self.step = self.epoch = 0
        self.policy = Policy(Need.SINGLE_STEPS, "")
        # Set by whoever starts the job.
        self.is_driven: Callable[[], bool] = bool
        self.why_not_driven = ""
        self.at_end: Callable[[TimeSpent | None], object] = bool
        self.batches: Batches | None = None
        # Keras's own hooks, and the logs that a progress bar has not had yet.
        self._hooks: dict[str, Any] = {}
        self._unshown: collections.deque[tuple[int, Any]] = collections.deque()
        self._next_draw, self._epochs_sure = 0.0, 1
        self._restore: dict[str, Any] = {}

    def start(self) -> None:
        """Takes over some hooks of the loop's `CallbackList`, until the loop ends."""
        mode, callbacks = self.mode, self._callbacks
        ours: dict[str, Any] = {
            f"on_{mode}_batch_begin": self._batch_begin,
            f"on_{mode}_batch_end": self._batch_end,
            f"on_{mode}_end": functools.partial(self._after_batches, f"on_{mode}_end"),
        }
        if mode == "train":
            _fits[id(callbacks)] = self
            ours["on_epoch_begin"] = self._epoch_begin
            ours["on_epoch_end"] = functools.partial(self._after_batches, "on_epoch_end")
        # A list that the user has passed again may still have the hooks of a job that has failed.
        if isinstance(left := getattr(vars(callbacks).get(next(iter(ours))), "__self__", 0), Job):
            left.end()
        timed = self.clock.in_callbacks
        self._hooks = {name: functools.partial(timed, getattr(callbacks, name)) for name in ours}
        self._begin, self._end = (self._hooks[name] for name in itertools.islice(ours, 2))
        self._is_patched = not vars(callbacks).keys().isdisjoint(itertools.islice(ours, 2))
        # Keras 3 hands each batch to another thread, and Keras 2 times the hooks against the step.
        self._flags = f"_async_{mode}", "_check_timing"
        self._restore = {name: vars(callbacks).get(name) for name in (*ours, *self._flags)}
        vars(callbacks).update(ours)

    def read(self, batches: Batches | None) -> None:
        """Ends the pass over the data that is under way, and starts the next."""
        if self.batches is not None:
            self.clock.credit(self.batches.position, isinstance(self.batches.source, ArraySource))
        self.batches = batches

    def end(self, is_complete: bool = False) -> None:
        spent = None
        if is_complete and self.fit is None and not self.why_not_driven:
            spent = self.clock.time_spent(_METHODS[self.mode], self.why_single)
        restore, self._restore = self._restore, {}
        self.read(None)
        for name, value in restore.items():
            vars(self._callbacks).pop(name, None)
            if value is not None:
                setattr(self._callbacks, name, value)
        if restore and self.fit is None:
            self.at_end(spent)

    @property
    def is_running(self) -> bool:
        return bool(self._restore)

    @property
    def steps_left_in_epoch(self) -> int:
        """Keras reads the stop flag only after a step, so one that is set leaves just this step."""
        if getattr(self.model, _STOP_FLAGS[self.mode], False):
            return 1
        return (self._generation.batch_count(self._data) or sys.maxsize) - self.step

    @property
    def why_single(self) -> str:
        """What keeps steps from being merged, as a sentence."""
        if self.why_not_driven:
            return self.why_not_driven
        if self.policy.need is Need.SINGLE_STEPS:
            return f"The callback {self.policy.neediest} looks at each batch."
        return self.batches.source.why_not_ahead if self.batches else ""

    def outlook(self) -> Outlook:
        batches, fit = self._generation.batch_count(self._data), self.fit or self
        if batches is None:
            return Outlook(self.serial, why_single=self.why_single, waited=self.clock.waited)
        planned = fit._epochs_planned
        per_call = self._generation.adapter.steps_per_execution(self.model)
        sure, most = (
            max(batches * epochs - self.step, 0) / per_call
            for epochs in (min(fit._epochs_sure, planned), planned)
        )
        source = self.batches and self.batches.source
        is_short = isinstance(source, ArraySource) and source.has_a_short_batch
        return Outlook(self.serial, sure, most, self.why_single, self.clock.waited, is_short)

    @property
    def _epochs_planned(self) -> int:
        """The running one included."""
        params = getattr(self._callbacks, "params", None) or {}
        return max(int(params.get("epochs") or 1) - self.epoch, 1) if self.mode == "train" else 1

    def start_new_line(self) -> bool:
        """Whether a message has to leave the progress bar's line, which is then forgotten."""
        bar = getattr(getattr(self._callbacks, "_progbar", None), "progbar", None)
        if not (getattr(bar, "_dynamic_display", False) and getattr(bar, "_prev_total_width", 0)):
            return False
        # The next redraw must not erase the message as if it were the old bar.
        bar._prev_total_width = 0  # type: ignore[union-attr]
        return True

    # The hooks. Keras calls them directly, so each contains the guard's faults itself.

    def _epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.epoch, self._next_draw = epoch, 0.0
        self._hooks["on_epoch_begin"](epoch, logs)

    def _batch_begin(self, batch: int, logs: Any = None) -> None:
        self.step = batch
        if not self._next_draw:
            self._next_draw = sys.float_info.min
            try:
                self._look_at_callbacks()
            except Exception as error:
                self.policy = Policy(Need.SINGLE_STEPS, "")
                contain(error, self.note)
        if self.policy.need >= Need.READS_LOGS:
            self._begin(batch, logs)

    def _look_at_callbacks(self) -> None:
        """At the start of each epoch, since any hook may have added hooks or other callbacks."""
        callbacks, api = self._callbacks, self._generation.adapter.api.callbacks
        self.policy = hooks.policy_for(callbacks, self.mode, api)
        if self._is_patched:
            self.policy = Policy(Need.SINGLE_STEPS, type(callbacks).__name__)
        elif self.why_not_driven and self.policy.need is Need.SHOWS_LOGS:
            # Only the driver sees a step's error, and so can show the pending logs ahead of it.
            self.policy = self.policy._replace(need=Need.SINGLE_STEPS)
        self._epochs_sure = hooks.epochs_sure_to_run(callbacks, self._epochs_planned, api)
        for flag in filter(self._restore.get, self._flags):
            # Neither suits hooks that get the logs of several steps at once.
            is_kept = self.policy.need is Need.SINGLE_STEPS
            if flag == self._flags[0] and tf.config.list_logical_devices("GPU"):
                is_kept = True  # There it lets the host go on while a step's logs are read.
            setattr(callbacks, flag, is_kept)

    def _batch_end(self, batch: int, logs: Any = None) -> None:
        if self.policy.need >= Need.READS_LOGS:
            self._end(batch, logs)
        elif self.policy.need is Need.SHOWS_LOGS:
            # Reading the logs waits for a GPU, so that is done for several steps at once.
            self._unshown.append((batch, None if self.mode == "predict" else logs))
            if (now := time.perf_counter()) >= self._next_draw:
                self._next_draw = now + _SECONDS_BETWEEN_DRAWS
                while self._unshown:
                    self._end(*self._unshown.popleft())

    def show_logs(self) -> None:
        """Gives the progress bar those that it has not had yet."""
        while self._unshown:
            self._end(*self._unshown.popleft())

    def _after_batches(self, hook: str, *arguments: Any, **keywords: Any) -> None:
        while self._unshown:
            self._end(*self._unshown.popleft())
        self._hooks[hook](*arguments, **keywords)
        if hook != "on_epoch_end":
            try:
                self.end(is_complete=True)
            except Exception as error:
                contain(error, self.note)
