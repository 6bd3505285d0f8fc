"""For which shapes a plan may run in XLA, and which others are worth a compilation.

It keeps keys and counts, and never a batch.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable

from keras_xla_guard._build.gates import Gates
from keras_xla_guard._build.region import Region
from keras_xla_guard._trial.history import UNTRIED, History, Signature
from keras_xla_guard._trial.verify import Decision, Verdict

_MOST_REMEMBERED = 4096


def is_worth_another_look(count: int) -> bool:
    """What keeps coming up, and is never settled, is looked into ever more rarely."""
    return count <= 4 or count & (count - 1) == 0


class Admission:
    """Takes the first few keys at first sight, and later ones when they recur."""

    def __init__(self, at_first_sight: int) -> None:
        self._at_first_sight = at_first_sight
        self._sightings: collections.Counter[Hashable] = collections.Counter()

    def is_due(self, key: Hashable, approved: int, has_recurred: bool = False) -> bool:
        """Counts a sighting of a key that is not among the `approved` ones."""
        if len(self._sightings) >= _MOST_REMEMBERED:
            self._sightings.clear()
        self._sightings[key] += 1
        count = self._sightings[key]
        if count == 1 and not has_recurred:
            return approved < self._at_first_sight
        return is_worth_another_look(count)


class ShapeCache:
    def __init__(self, gates: Gates, at_first_sight: int) -> None:
        self.gates, self._admission = gates, Admission(at_first_sight)
        self.history: History = {}
        # Signatures for which every region is approved, and those for which one never will be.
        self.ready: frozenset[Signature] = frozenset()
        self._refused: set[Signature] = set()
        # Those that were ready under an earlier plan, which count as having recurred.
        self._once_ready: frozenset[Signature] = frozenset()

    def is_undecided(self, signature: Signature) -> bool:
        is_closed = any(history.is_closed for history in self.history.values())
        return not (is_closed or signature in self.ready or signature in self._refused)

    def is_step_due(self, signature: Signature) -> bool:
        """For a plan without gates. Counts a sighting, and says whether to verify it now."""
        return self._admission.is_due(signature, len(self.ready), signature in self._once_ready)

    def is_region_due(self, region: Region, key: Hashable, signature: Signature) -> bool:
        approved = len(self.history.get(region, UNTRIED).approved)
        has_recurred = bool(signature) and signature in self._once_ready
        return self._admission.is_due((region.serial, key), approved, has_recurred)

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
