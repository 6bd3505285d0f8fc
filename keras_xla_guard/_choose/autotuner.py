"""Settles on the fastest plan, trying one family of ops in or out of XLA at a time.

It sees only names and seconds, and needs no TensorFlow.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Hashable, Mapping

from keras_xla_guard._choose.choice import OTHER_FORMS, PLAIN, Choice, Family
from keras_xla_guard._choose.race import Race

# A challenger must win by more than the timing can be trusted.
_MARGIN = 0.98
# A plan this far ahead has beaten the plain kernels, so only more XLA is worth a compilation.
_FAR_AHEAD = 1 / 1.3


@dataclasses.dataclass(frozen=True)
class Search:
    """How far the search for a step's plan has got. A later job can take it up from there."""

    first_guess: Choice
    untried: tuple[Family, ...]
    # The step time of each plan that was timed, in any one unit.
    times: Mapping[Choice, float] = dataclasses.field(default_factory=dict)
    # Plans that turned out to leave nothing to XLA, or that no batch could verify.
    unusable: frozenset[Choice] = frozenset()
    # For a plan whose steps can be merged: the share of its time that is expected to be left then.
    merged_shares: Mapping[Choice, float] = dataclasses.field(default_factory=dict)

    @property
    def fastest(self) -> Choice | None:
        return min(self.times, key=lambda c: self.times[c] * self.merged_share(c), default=None)

    def merged_share(self, choice: Choice) -> float:
        return self.merged_shares.get(choice, 1.0)

    def share(self, choice: Choice) -> float | None:
        """The step time of `choice` as a share of plain's, if both were timed."""
        is_known = choice in self.times and PLAIN in self.times
        return self.times[choice] / self.times[PLAIN] if is_known else None


class State(enum.Enum):
    # There is a candidate left, for a job that is long enough to pay for it.
    WAITING = enum.auto()
    # The challenger is being compiled and verified.
    PREPARING = enum.auto()
    RACING = enum.auto()
    SETTLED = enum.auto()


class Autotuner:
    def __init__(self, search: Search, champion: Choice) -> None:
        self.search, self.champion = search, champion
        self.challenger, self._race = champion, Race()
        self.state = self._rest()

    @classmethod
    def settled_on(cls, choice: Choice) -> Autotuner:
        tuner = cls(Search(choice, ()), choice)
        tuner.state = State.SETTLED
        return tuner

    @property
    def turn(self) -> Choice:
        """The plan for the next step."""
        return self.challenger if self.state is State.RACING and self._race.turn else self.champion

    @property
    def next_candidate(self) -> Choice | None:
        search = self.search
        timed = [choice for choice in search.times if choice.uses_xla]
        base = min(timed, key=search.times.__getitem__, default=search.first_guess)
        candidates = [search.first_guess, PLAIN, *map(base.toggled, search.untried)]
        done = {self.champion, *search.times, *search.unusable}
        return next((choice for choice in candidates if choice not in done), None)

    def prepare(self, challenger: Choice) -> None:
        self.challenger, self.state = challenger, State.PREPARING

    def expect_merging(self, choice: Choice, share: float) -> None:
        """Plans race on single steps, where a short step's call hides what merging would gain."""
        shares = {choice: share, **self.search.merged_shares}
        self.search = dataclasses.replace(self.search, merged_shares=shares)

    def start_race(self, champion_seconds: float = 0.0) -> None:
        self._race, self.state = Race(champion_seconds), State.RACING

    def drop_challenger(self) -> None:
        self._cross_off(unusable=self.search.unusable | {self.challenger})

    def record(self, choice: Choice, signature: Hashable, seconds: float) -> None:
        if self.state is not State.RACING or choice not in (self.champion, self.challenger):
            return
        self._race.record(int(choice == self.challenger), signature, seconds)
        ratio = self._race.ratio()
        if ratio is None:
            return
        search = self.search
        to_tie = search.merged_share(self.champion) / search.merged_share(self.challenger)
        wins, times = ratio < _MARGIN * to_tie, dict(search.times)
        champions = times.setdefault(self.champion, 1.0)
        times[self.challenger] = champions * (ratio if wins else max(ratio, 1.001 * to_tie))
        self.champion = self.challenger if wins else self.champion
        self._cross_off(times=times)

    def _cross_off(self, **changes: Mapping[Choice, float] | frozenset[Choice]) -> None:
        before = self.search
        search = dataclasses.replace(before, **changes)  # type: ignore[arg-type]
        is_a_variant = self.challenger not in (before.first_guess, PLAIN)
        is_far_ahead = (search.share(self.champion) or 1) <= _FAR_AHEAD
        untried = search.untried[is_a_variant:]
        if is_far_ahead:
            outside = self.champion.families - OTHER_FORMS
            untried = tuple(family for family in untried if family in outside)
        self.search = dataclasses.replace(search, untried=untried)
        self.state = self._rest()

    def _rest(self) -> State:
        return State.SETTLED if self.next_candidate is None else State.WAITING
