"""Whether the rest of a job is long enough to pay for one more compilation."""

from __future__ import annotations

import collections
import statistics
from typing import Protocol

# A first estimate of a compilation with its trial, until one has been measured.
_SECONDS_PER_PLAN, _SECONDS_PER_OP = 0.3, 0.004
# The share of a job's time that may go into the first plan, and into all of them together.
_FIRST_SHARE, _TOTAL_SHARE = 0.4, 0.2
_STEPS_TO_MEASURE = 3
# A hand-written loop does not say how long it is. One that gets this far is taken to be long.
_STEPS_OF_A_LONG_LOOP = 8


class Job(Protocol):
    # The steps so far.
    calls: int

    def calls_left(self) -> float | None: ...


class Budget:
    def __init__(self, ops: int, job: Job) -> None:
        self._job = job
        self.next_cost = _SECONDS_PER_PLAN + _SECONDS_PER_OP * ops
        self._recent: collections.deque[float] = collections.deque(maxlen=9)
        # The steps that were timed.
        self.steps = 0
        # Whether the last job that said how long it is was too short.
        self.is_known_to_be_short = False

    def record(self, seconds: float) -> None:
        self.steps += 1
        # The first step also sets the function up.
        if self.steps > 1:
            self._recent.append(seconds)

    @property
    def step_seconds(self) -> float:
        # The low median, so that one stall among two steps does not make a job look long.
        return statistics.median_low(self._recent) if self._recent else 0.0

    def allows(self, spent: float | None) -> bool:
        """`spent` is what earlier plans have cost, or None for the first."""
        calls, is_measured = self._job.calls_left(), self.steps >= _STEPS_TO_MEASURE
        self.is_known_to_be_short = calls is not None and (
            is_measured or calls < _STEPS_OF_A_LONG_LOOP
        )
        if not is_measured:
            return False
        if calls is None and spent is None:
            return self.steps >= _STEPS_OF_A_LONG_LOOP
        # A job that has already taken a while, perhaps as many short calls, will likely go on.
        ahead = max(calls or 0, 4 * self._job.calls) * self.step_seconds
        if spent is None:
            return self.next_cost <= _FIRST_SHARE * ahead
        return spent + self.next_cost <= _TOTAL_SHARE * ahead
