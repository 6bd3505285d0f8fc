"""Keeps steps from running twice, first in XLA and then plain, for long. It needs no TensorFlow."""

from __future__ import annotations

_FREE_STRIKES = 2
_STEPS_TO_CLEAR_A_STRIKE = 4
_MOST_STRIKES = 12


class Backoff:
    """After steps that XLA has held back in close succession, ever more steps run plain."""

    def __init__(self) -> None:
        self._strikes = self._resumes_at = 0

    def record(self, step: int) -> None:
        """`step` is the number of the one that was held back."""
        cleared = max(step - self._resumes_at, 0) // _STEPS_TO_CLEAR_A_STRIKE
        self._strikes = min(max(self._strikes - cleared, 0) + 1, _MOST_STRIKES)
        pause = 2 ** (self._strikes - _FREE_STRIKES) if self.is_frequent else 0
        self._resumes_at = step + 1 + pause

    @property
    def is_frequent(self) -> bool:
        return self._strikes > _FREE_STRIKES

    def steps_to_wait(self, step: int) -> int:
        """How many steps run plain, from number `step` on."""
        return max(self._resumes_at - step, 0)
