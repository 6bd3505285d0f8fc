"""For which shapes a plan may run in XLA, and which others are worth a compilation.

It keeps keys and counts, and never a batch.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable

from keras_xla_guard._build.gates import Gates
from keras_xla_guard._trial.history import History, Signature
from keras_xla_guard._trial.verify import Decision, Verdict

_MOST_REMEMBERED = 4096
_AT_FIRST_SIGHT = 8


def is_worth_another_look(count: int) -> bool:
    """What keeps coming up, and is never settled, is looked into ever more rarely."""
    return count <= 4 or count & (count - 1) == 0


class Sightings:
    """How often each of many keys has come. Past a limit it starts again."""

    def __init__(self) -> None:
        self._counts: collections.Counter[Hashable] = collections.Counter()

    def count(self, key: Hashable) -> int:
        """Counts one more, and returns the total."""
        if len(self._counts) >= _MOST_REMEMBERED and key not in self._counts:
            self._counts.clear()
        self._counts[key] += 1
        return self._counts[key]


def is_due_without_a_clock(sightings: int, approved: int) -> bool:
    """For `mode="xla"`: the first few shapes at first sight, and later ones when they recur."""
    return sightings > 1 or approved < _AT_FIRST_SIGHT


class ShapeCache:
    def __init__(self, gates: Gates) -> None:
        self.gates, self._sightings, self._attempts = gates, Sightings(), Sightings()
        self.history: History = {}
        # Signatures for which every region is approved, and those for which one never will be.
        self.ready: frozenset[Signature] = frozenset()
        self._refused: set[Signature] = set()
        # Those that were ready under an earlier plan, which count as having recurred.
        self._once_ready: frozenset[Signature] = frozenset()

    def is_undecided(self, signature: Signature) -> bool:
        is_closed = any(history.is_closed for history in self.history.values())
        return not (is_closed or signature in self.ready or signature in self._refused)

    def sight(self, key: Hashable, signature: Signature) -> int:
        """Counts a sighting of `key`, in a step with `signature`, and returns the total."""
        return self._sightings.count(key) + (bool(signature) and signature in self._once_ready)

    def may_attempt(self, key: Hashable) -> bool:
        """Counts a wish for a trial. One that settles nothing is granted ever more rarely."""
        return is_worth_another_look(self._attempts.count(key))

    def absorb(
        self, verdict: Verdict, signature: Signature, has_gates: bool, is_new_plan: bool
    ) -> None:
        # The gates come first: if Ctrl-C strikes in between, a trial is repeated and no more.
        if has_gates:
            for region, inputs in verdict.approvals:
                if region in verdict.history:
                    self.gates.approve(region, inputs)
            for region, history in verdict.history.items():
                if history.is_closed:
                    self.gates.close(region, revoke=not history.approved)
        if is_new_plan:
            self._once_ready, self.ready, self._refused = (
                self._once_ready | self.ready,
                frozenset(),
                set(),
            )
        self.history = verdict.history
        if verdict.decision is Decision.APPROVED and not has_gates:
            self.ready |= {signature}
        elif len(self._refused) < _MOST_REMEMBERED and any(
            region.key(inputs) in verdict.history[region].refused
            for region, inputs in verdict.examples.items()
            if region in verdict.history
        ):
            self._refused.add(signature)
