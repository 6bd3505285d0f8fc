"""One plan of a session: its executable, and the shapes for which that may run."""

from __future__ import annotations

from keras_xla_guard._build.executable import Executable
from keras_xla_guard._build.gates import Gates
from keras_xla_guard._partition.layout import Layout
from keras_xla_guard._report.findings import Finding
from keras_xla_guard._run.routes import StepCall, step_call
from keras_xla_guard._run.shape_cache import ShapeCache
from keras_xla_guard._trial.history import UNTRIED, Signature
from keras_xla_guard._trial.snapshot import RegionInputs, gather_kept
from keras_xla_guard._trial.verify import Decision, Verdict


class Candidate:
    def __init__(self, executable: Executable, at_first_sight: int) -> None:
        self.executable = executable
        self.shapes = ShapeCache(Gates(executable.prepared.target.host), at_first_sight)
        self.findings: dict[Finding, None] = {}
        self.verifications = 0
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

    def take_kept_inputs(self, signature: Signature) -> tuple[RegionInputs, RegionInputs]:
        """What the gates have kept: the inputs that are due for a trial, and those only to note."""
        due, noted = [], []
        for region, values in self.shapes.gates.take_misses(self.executable.regions.values()):
            key, history = region.key(gather_kept(region, values)), self.shapes.history[region]
            if history.is_decided(key):
                continue
            if self.shapes.is_region_due(region, key, signature):
                due.append((region, values))
            elif not history.is_variation_known:
                noted.append((region, values))
        return due, noted

    def absorb(self, executable: Executable, verdict: Verdict, signature: Signature) -> None:
        has_gates, is_new = executable.layout is Layout.GATED, executable is not self.executable
        self.shapes.absorb(verdict, signature, has_gates, is_new)
        self.executable = executable
        self.verifications += 1
        self.findings.update(dict.fromkeys(verdict.findings))
        self.is_conclusive |= verdict.decision is Decision.APPROVED or bool(verdict.findings)
