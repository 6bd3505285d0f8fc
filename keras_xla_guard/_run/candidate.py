"""One plan of a session: its executable, and the shapes for which that may run."""

from __future__ import annotations

from typing import NamedTuple

from keras_xla_guard._build.executable import Executable
from keras_xla_guard._build.gates import Gates, Kept, Mark
from keras_xla_guard._partition.layout import Layout
from keras_xla_guard._report.findings import Finding
from keras_xla_guard._run.routes import StepCall, step_call
from keras_xla_guard._run.shape_cache import ShapeCache
from keras_xla_guard._trial.history import UNTRIED, Signature
from keras_xla_guard._trial.snapshot import gather_kept
from keras_xla_guard._trial.verify import Decision, Verdict


class KeptInputs(NamedTuple):
    """What regions have kept in a step, by what is to be done with it."""

    held_back: list[Kept]
    # For a spot check.
    sampled: list[Kept]
    # Of new shapes: those that are worth a compilation, and those that only tell what varies.
    due: list[Kept]
    to_note: list[Kept]


class Candidate:
    def __init__(self, executable: Executable, at_first_sight: int) -> None:
        self.executable = executable
        self.shapes = ShapeCache(Gates(executable.prepared.target.host), at_first_sight)
        self.findings: dict[Finding, None] = {}
        self.verifications, self._is_paused = 0, False
        # Whether enough is known of it to tell the user.
        self.is_conclusive = not executable.regions

    @property
    def has_gates(self) -> bool:
        return self.executable.layout is Layout.GATED

    @property
    def is_useless(self) -> bool:
        """Whether no step will ever run any of it in XLA."""
        histories = [self.shapes.history.get(r, UNTRIED) for r in self.executable.regions.values()]
        is_out = [each.is_closed and not each.approved for each in histories]
        return all(is_out) or (any(is_out) and not self.has_gates)

    def lacks(self, signature: Signature) -> bool:
        """Whether a trial ahead of the step could let more of it run in XLA."""
        if not self.executable.regions:
            return False
        return not self.verifications if self.has_gates else self.shapes.is_undecided(signature)

    def call_for(self, signature: Signature) -> StepCall | None:
        is_ready = self.verifications if self.has_gates else signature in self.shapes.ready
        if not is_ready or not self.executable.regions:
            return None
        return step_call(self.executable, self.shapes.gates)

    def take_kept_inputs(self, signature: Signature) -> KeptInputs:
        sorted_inputs = KeptInputs([], [], [], [])
        for kept in self.shapes.gates.take_kept(self.executable.regions.values()):
            region = kept.region
            key, history = region.key(gather_kept(region, kept.values)), self.shapes.history[region]
            if kept.flag:
                sorted_inputs.held_back.append(kept)
            elif key in history.approved:
                sorted_inputs.sampled.append(kept)
            elif history.is_decided(key):
                continue
            elif self.shapes.is_region_due(region, key, signature):
                sorted_inputs.due.append(kept)
            elif not history.is_variation_known:
                sorted_inputs.to_note.append(kept)
        return sorted_inputs

    def can_be_compared(self, signature: Signature) -> bool:
        """Whether such a step runs in XLA, and plain can run it too."""
        is_approved = any(each.approved for each in self.shapes.history.values())
        is_ready = is_approved if self.has_gates else signature in self.shapes.ready
        return is_ready and self.can_run_plain

    @property
    def can_run_plain(self) -> bool:
        return all(finding.id != "not-verified" for finding in self.findings)

    def pause(self, is_paused: bool) -> None:
        """Has the gates run every region plain for now, where the function itself must stay."""
        if is_paused != self._is_paused:
            self.shapes.gates.mark_approved_keys(Mark.SUSPENDED if is_paused else Mark.APPROVED)
            self._is_paused = is_paused

    @property
    def is_under_suspicion(self) -> bool:
        return any(each.chance_failures and each.approved for each in self.shapes.history.values())

    def stop_using_xla(self) -> None:
        """For a plan whose function has to go on running the steps."""
        for region in self.executable.regions.values():
            self.shapes.gates.close(region, revoke=True)

    def absorb(self, executable: Executable, verdict: Verdict, signature: Signature) -> None:
        has_gates, is_new = executable.layout is Layout.GATED, executable is not self.executable
        self.shapes.absorb(verdict, signature, has_gates, is_new)
        self.executable = executable
        self.verifications += 1
        self.findings.update(dict.fromkeys(verdict.findings))
        self.is_conclusive |= verdict.decision is Decision.APPROVED or bool(verdict.findings)
