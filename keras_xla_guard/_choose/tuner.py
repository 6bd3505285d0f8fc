"""Settles on the fastest plan, trying one family of ops in or out of XLA at a time."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from keras_xla_guard._choose import candidates
from keras_xla_guard._choose.budget import Budget
from keras_xla_guard._choose.candidates import Choice
from keras_xla_guard._choose.race import Race
from keras_xla_guard._rewrite.prepare import Prepared

# A challenger must win by more than the timing can be trusted.
_MARGIN = 0.98
_STEPS_ALWAYS_TIMED = 16
# The other candidates give ops back to plain kernels, which a plan this far ahead has beaten.
_FAR_AHEAD = 1 / 1.3


class Tuner:
    def __init__(
        self,
        budget: Budget,
        prepared: Callable[[], Prepared],
        spent: Callable[[], float],
        known: dict[Choice, float] | None = None,
    ) -> None:
        """`known` holds the shares that an earlier race on the same graph found."""
        self.budget, self._prepared, self._spent, self._known = budget, prepared, spent, known
        self.champion: Choice = None
        # Each plan's step time, as a share of the plain graph's.
        self.shares: dict[Choice, float] = {None: 1.0}
        self.plain_seconds = 0.0
        self.is_settled = self.is_recalled = False
        self.challenger: Choice = None
        self._race: Race | None = None
        self._untried: list[str] = []
        self._spent_before = 0.0

    @property
    def has_started(self) -> bool:
        return len(self.shares) > 1 or self._race is not None

    @property
    def is_racing(self) -> bool:
        return self._race is not None

    @property
    def is_waiting(self) -> bool:
        """Whether only a longer job can bring another race, so that few steps need timing."""
        return self._race is None and self.budget.steps >= _STEPS_ALWAYS_TIMED

    def choose(self) -> Choice:
        """The plan for the next step."""
        if self._race is None and not self.is_settled:
            self._start_race()
        return self.challenger if self._race and self._race.turn else self.champion

    def _start_race(self) -> None:
        if not self.budget.allows(self._spent() if self.has_started else None):
            return
        if self.has_started:
            timed = [choice for choice in self.shares if choice is not None]
            self.challenger = min(timed, key=self.shares.__getitem__) ^ {self._untried.pop(0)}
        else:
            self.plain_seconds = self.budget.step_seconds
            if self._known is not None:
                self.settle(self._known)
                return
            self.challenger = candidates.first_guess(self._prepared())
            # What the first guess leaves outside is the least likely to gain from coming in.
            families = candidates.families_in(self._prepared())
            self._untried = sorted(families, key=self.challenger.__contains__)
        self._race, self._spent_before = Race(), self._spent()

    def settle(self, shares: dict[Choice, float]) -> None:
        self.shares, self.is_settled, self.is_recalled = shares, True, True
        self.champion = min(shares, key=shares.__getitem__)

    def record(self, choice: Choice, signature: Hashable, seconds: float) -> bool:
        """Returns whether this step has ended a race."""
        if choice == self.champion:
            self.budget.record(seconds)
        if self._race is None or choice not in (self.champion, self.challenger):
            return False
        self._race.record(int(choice == self.challenger), signature, seconds)
        ratio = self._race.ratio()
        if ratio is None:
            return False
        wins = ratio < _MARGIN
        self.shares[self.challenger] = self.shares[self.champion] * (
            ratio if wins else max(ratio, 1.001)
        )
        self.champion = self.challenger if wins else self.champion
        self.budget.next_cost = self._spent() - self._spent_before
        if self.shares[self.champion] <= _FAR_AHEAD:
            self._untried.clear()
        self._race, self.is_settled = None, not self._untried
        if self._untried:
            self._start_race()
        return True
