"""Times steps on a device that may still be working when a call returns."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable

_STEPS_PER_LAP = 4
# Beside this much work, what a wait takes from the overlap is too little to matter.
_SECONDS_PER_LAP = 0.5


class Stopwatch:
    """A GPU works on one step while the host prepares the next. Waiting for it after each step
    would hide whether a plan keeps that overlap, so several steps in a row are timed as one lap.
    """

    def __init__(
        self, wait: Callable[[], None] | None, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        """`wait` returns once the device is idle. It is None where a call does all its work."""
        self._wait, self._clock = wait, clock
        self._plan: Hashable = None
        self._start, self._steps = 0.0, 0
        self._has_run: set[Hashable] = set()

    @property
    def needs_the_next_step(self) -> bool:
        """Whether the lap may go on after the step that has just started."""
        return self._wait is not None and 0 < self._steps < _STEPS_PER_LAP

    def start_step(self, plan: Hashable) -> None:
        if not self._steps or plan != self._plan:
            if self._wait is not None:
                self._wait()
            self._plan, self._start, self._steps = plan, self._clock(), 0
        self._steps += 1

    def end_step(self) -> float | None:
        """The seconds of each step of the lap, if that is over."""
        if not self._steps:
            return None
        # A plan's first step also sets it up.
        is_first = self._plan not in self._has_run
        self._has_run.add(self._plan)
        if self._wait is not None:
            is_short = self._clock() - self._start < _SECONDS_PER_LAP
            if self.needs_the_next_step and is_short and not is_first:
                return None
            self._wait()
        steps, self._steps = self._steps, 0
        return (self._clock() - self._start) / steps

    def discard_lap(self) -> None:
        self._steps = 0
