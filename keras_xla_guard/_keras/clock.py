"""Measures where a job's time goes, and enters what the loop saves in the ledger."""

from __future__ import annotations

import time

from keras_xla_guard._report.time_spent import TimeSpent
from keras_xla_guard._schedule import costs
from keras_xla_guard._schedule.ledger import LEDGER

# A shorter job is not worth a closing line.
_SECONDS_WORTH_TELLING = 5.0


class Clock:
    """A `fit` shares it with its validations."""

    def __init__(self) -> None:
        self._start, self._ledger = time.perf_counter(), (LEDGER.saved - LEDGER.lost, LEDGER.waited)
        self.tracing = self.input = self.steps = self.callbacks = 0.0
        # The wait for batches since the last call of a step function, and the number of those.
        self.waited, self.calls = 0.0, 0
        self._step_start, self._is_tracing = self._own_time(), False

    def start_step(self, is_tracing: bool) -> None:
        self._step_start, self._is_tracing = self._own_time(), is_tracing

    def stop_step(self) -> None:
        if self._is_tracing:
            self.tracing += self._own_time() - self._step_start
        else:
            self.steps += self._own_time() - self._step_start

    def _own_time(self) -> float:
        """A clock that stands still while a step waits for its batch, or for the guard's work."""
        return time.perf_counter() - self.input - LEDGER.waited

    def credit(self, steps: int, pipelines: int) -> None:
        """For that many steps, and `tf.data` iterators over arrays, which Keras has not run."""
        saved = steps * costs.LOOP_SECONDS_PER_STEP + pipelines * costs.LOOP_SECONDS_PER_PIPELINE
        LEDGER.saved += saved
        LEDGER.unguarded += saved

    def time_spent(self, job: str, why_single: str) -> TimeSpent | None:
        total, (balance, waited) = time.perf_counter() - self._start, self._ledger
        if total < _SECONDS_WORTH_TELLING:
            return None
        return TimeSpent(
            job,
            total,
            self.tracing,
            self.input,
            self.steps,
            self.callbacks,
            guard=LEDGER.waited - waited,
            saved=LEDGER.saved - LEDGER.lost - balance,
            lost_to_single_steps=self.calls * costs.SECONDS_PER_CALL * bool(why_single),
            why_single=why_single,
        )
