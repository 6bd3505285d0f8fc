"""Watches the steps that run in XLA, and says when one should be looked at again."""

from __future__ import annotations

import time

from keras_xla_guard._choose.backoff import Backoff
from keras_xla_guard._choose.spot_checks import SpotChecks
from keras_xla_guard._rewrite.checks import NOT_FINITE
from keras_xla_guard._run.shape_cache import is_worth_another_look


class Monitor:
    """Each method takes the number of steps so far."""

    def __init__(self) -> None:
        self._backoff, self.spot_checks = Backoff(), SpotChecks()
        self._start, self._held_back = time.perf_counter(), 0
        # That of the latest step in XLA that was timed.
        self.step_seconds = 0.0

    def is_worth_a_look(self, steps: int, flag: int) -> bool:
        """Takes note of a step that was held back, with its flag."""
        self._backoff.record(steps)
        # An input check or a rewrite's condition is meant to fail now and then.
        if flag != NOT_FINITE and not self._backoff.is_frequent:
            return False
        self._held_back += 1
        return is_worth_another_look(self._held_back)

    def forgive(self) -> None:
        """The plan has changed, or the batch was at fault, so XLA deserves a fresh start."""
        self._backoff, self._held_back = Backoff(), 0

    def plain_steps_ahead(self, steps: int) -> int:
        return self._backoff.steps_to_wait(steps)

    def steps_to_spot_check(self, steps: int) -> int:
        job_seconds = time.perf_counter() - self._start
        return self.spot_checks.steps_to_wait(steps, job_seconds, self.step_seconds)
