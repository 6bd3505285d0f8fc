"""When to compare an approved variant with plain again."""

from __future__ import annotations

_SHARE_OF_THE_JOB = 0.01
_FIRST_STEP = 16
# Not a power of two, so that the checks fall on different phases of a cycle of steps.
_GROWTH = 1.7
# The plain run, XLA's, and the reading of both.
_STEPS_PER_CHECK = 5


class SpotChecks:
    """They come ever more rarely, and only as the job's time so far pays for them."""

    def __init__(self) -> None:
        self._next_step = _FIRST_STEP
        self._spent = self._cost = 0.0
        self._is_urgent = False

    def expect(self, plain_seconds: float) -> None:
        """Takes a first estimate of a check's plain run, until a whole check has been timed."""
        self._cost = self._cost if self._spent else 2 * plain_seconds

    def steps_to_wait(self, steps: int, job_seconds: float) -> int:
        """Both count from the first step. 0 means that a check is due."""
        if self._is_urgent:
            return 0
        step_seconds = max(job_seconds, 1e-9) / max(steps, 1)
        cost = self._cost if self._spent else max(self._cost, _STEPS_PER_CHECK * step_seconds)
        seconds_to_wait = (self._spent + cost) / _SHARE_OF_THE_JOB - job_seconds
        by_time = min(seconds_to_wait / step_seconds, steps)
        return max(self._next_step - steps, int(by_time) + (seconds_to_wait > 0), 0)

    def record(self, steps: int, seconds: float, is_suspicious: bool) -> None:
        """A difference that may have been chance is looked at again on the next batch."""
        self._spent, self._cost, self._is_urgent = self._spent + seconds, seconds, is_suspicious
        self._next_step = int(steps * _GROWTH) + 1
