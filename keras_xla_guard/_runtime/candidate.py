"""One plan of a session: its executable, and what its verifications have found."""

from __future__ import annotations

from typing import NamedTuple

from keras_xla_guard._build.executable import Executable
from keras_xla_guard._build.gates import Gates, Kept, Mark
from keras_xla_guard._partition.layout import Layout
from keras_xla_guard._report.findings import Finding
from keras_xla_guard._runtime.routes import StepCall, step_call
from keras_xla_guard._schedule.events import Coverage
from keras_xla_guard._schedule.variants import Shape
from keras_xla_guard._trial.history import UNTRIED, History, Signature
from keras_xla_guard._trial.snapshot import gather_kept
from keras_xla_guard._trial.verify import Decision, Verdict


class KeptInputs(NamedTuple):
    """What regions have kept in a step, by the reason."""

    held_back: list[Kept]
    # For a spot check.
    sampled: list[Kept]
    # Of shapes on which no trial has decided.
    new: dict[Shape, Kept]


class Candidate:
    def __init__(self, executable: Executable) -> None:
        self.executable, self.gates = executable, Gates(executable.prepared.target.host)
        self.history: History = {}
        self.findings: dict[Finding, None] = {}
        # Signatures for which every region is approved, and those for which one never will be.
        self._ready, self._refused = frozenset[Shape](), frozenset[Shape]()
        self._is_tried, self._plain_can_run = False, True
        # Whether enough is known of it to tell the user.
        self.is_conclusive = not executable.regions
        self._mark, self._keeps_new_shapes = Mark.APPROVED, True

    @property
    def has_gates(self) -> bool:
        return self.executable.layout is Layout.GATED

    @property
    def coverage(self) -> Coverage:
        histories = [self.history.get(r, UNTRIED) for r in self.executable.regions.values()]
        is_out = [each.is_closed and not each.approved for each in histories]
        if all(is_out) or (any(is_out) and not self.has_gates):
            return Coverage(is_closed=True)
        unknown = [each for each in histories if not each.is_variation_known]
        surveyed = frozenset(shape for each in unknown for _, shape in each.first_keys)
        is_approved = any(each.approved for each in histories)
        return Coverage(
            frozenset([None] * is_approved) if self.has_gates else self._ready,
            self._refused,
            is_closed=not self.has_gates and any(each.is_closed for each in histories),
            has_gates=self.has_gates and self._is_tried,
            surveyed=surveyed if unknown else None,
            is_under_suspicion=any(each.chance_failures and each.approved for each in histories),
            plain_can_run=self._plain_can_run,
        )

    def call(self) -> StepCall:
        return step_call(self.executable, self.gates)

    def absorb(self, executable: Executable, verdict: Verdict, signature: Signature) -> None:
        has_gates, history = executable.layout is Layout.GATED, verdict.history
        # The gates come first: if Ctrl-C strikes in between, a trial is repeated and no more.
        if has_gates:
            for region, inputs in verdict.approvals:
                if region in history:
                    self.gates.approve(region, inputs)
            for region in (each for each in history if history[each].is_closed):
                self.gates.close(region, revoke=not history[region].approved)
            self.gates.mark_approved_keys(self._mark)
        if executable is not self.executable:
            self._ready = self._refused = frozenset()
        self.executable, self.history, self._is_tried = executable, history, True
        examples = ((r, inputs) for r, inputs in verdict.examples.items() if r in history)
        if verdict.decision is Decision.APPROVED:
            self._ready |= {signature}
        elif any(region.key(inputs) in history[region].refused for region, inputs in examples):
            self._refused |= {signature}
        self.findings.update(dict.fromkeys(verdict.findings))
        self._plain_can_run &= not verdict.is_unverified
        self.is_conclusive |= verdict.decision is Decision.APPROVED or bool(verdict.findings)

    def take_kept_inputs(self) -> KeptInputs:
        inputs = KeptInputs([], [], {})
        for kept in self.gates.take_kept(self.executable.regions.values()):
            history = self.history.get(kept.region, UNTRIED)
            key = kept.region.key(gather_kept(kept.region, kept.values))
            if kept.flag:
                inputs.held_back.append(kept)
            elif key in history.approved:
                inputs.sampled.append(kept)
            elif not history.is_decided(key):
                inputs.new[kept.region.serial, key] = kept
        return inputs

    def set_gates(self, mark: Mark, keeps_new_shapes: bool) -> None:
        """`mark` says what they do for approved shapes."""
        if self.has_gates and mark != self._mark:
            self.gates.mark_approved_keys(mark)
        if self.has_gates and keeps_new_shapes != self._keeps_new_shapes:
            for region in self.executable.regions.values():
                if not keeps_new_shapes:
                    self.gates.close(region)
                elif not self.history.get(region, UNTRIED).is_closed:
                    self.gates.reopen(region)
        self._mark, self._keeps_new_shapes = mark, keeps_new_shapes
