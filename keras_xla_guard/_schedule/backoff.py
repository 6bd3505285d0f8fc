"""Makes what keeps failing happen ever more rarely."""

from __future__ import annotations

_FREE_STRIKES = 2
_STEPS_TO_CLEAR_A_STRIKE = 4
_MOST_STRIKES = 12


class Backoff:
    """After strikes in close succession, each pause is twice as long as the last."""

    def __init__(self) -> None:
        self._strikes = self._resumes_at = self._wishes = 0

    def record(self, step: int) -> None:
        """`step` is the number of the one that has failed."""
        cleared = max(step - self._resumes_at, 0) // _STEPS_TO_CLEAR_A_STRIKE
        self._strikes = min(max(self._strikes - cleared, 0) + 1, _MOST_STRIKES)
        pause = 2 ** (self._strikes - _FREE_STRIKES) if self.is_frequent else 0
        self._resumes_at = step + 1 + pause

    @property
    def is_frequent(self) -> bool:
        return self._strikes > _FREE_STRIKES

    def steps_to_wait(self, step: int) -> int:
        """How long the pause lasts, from step number `step` on."""
        return max(self._resumes_at - step, 0)

    def grants(self) -> bool:
        """For work that is wished for again and again, since it never settles anything."""
        self._wishes += 1
        if is_granted := not self.steps_to_wait(self._wishes):
            self.record(self._wishes)
        return is_granted
