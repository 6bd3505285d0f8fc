"""One plan of a session: its executable, and the shapes for which that may run."""

from __future__ import annotations

from typing import NamedTuple

from keras_xla_guard._build.executable import Executable
from keras_xla_guard._build.gates import Gates, Kept, Mark
from keras_xla_guard._choose.backoff import Backoff
from keras_xla_guard._partition.layout import Layout
from keras_xla_guard._report.findings import Finding
from keras_xla_guard._run.routes import StepCall, step_call
from keras_xla_guard._run.shape_cache import ShapeCache
from keras_xla_guard._trial.history import UNTRIED, Signature
from keras_xla_guard._trial.snapshot import gather_kept
from keras_xla_guard._trial.verify import Decision, Verdict


class KeptInputs(NamedTuple):
    """What regions have kept in a step, by the reason."""

    held_back: list[Kept]
    # For a spot check.
    sampled: list[Kept]
    # Of shapes on which no trial has decided.
    new: list[Kept]


class Candidate:
    def __init__(self, executable: Executable) -> None:
        self.executable = executable
        self.shapes = ShapeCache(Gates(executable.prepared.target.host))
        self.findings: dict[Finding, None] = {}
        self.verifications = 0
        # What plain took in the latest verification.
        self.plain_seconds = 0.0
        # Whether enough is known of it to tell the user.
        self.is_conclusive = not executable.regions
        # Keeping the inputs of shapes that never earn a compilation would slow every step.
        self._fruitless, self.muted_steps = Backoff(), 0
        self._is_paused = self._is_muted = False

    @property
    def has_gates(self) -> bool:
        return self.executable.layout is Layout.GATED

    @property
    def is_useless(self) -> bool:
        """Whether no step will ever run any of it in XLA."""
        histories = [self.shapes.history.get(r, UNTRIED) for r in self.executable.regions.values()]
        is_out = [each.is_closed and not each.approved for each in histories]
        return all(is_out) or (any(is_out) and not self.has_gates)

    @property
    def can_run_plain(self) -> bool:
        return all(finding.id != "not-verified" for finding in self.findings)

    @property
    def is_under_suspicion(self) -> bool:
        return any(each.chance_failures and each.approved for each in self.shapes.history.values())

    def lacks(self, signature: Signature) -> bool:
        """Whether a trial ahead of the step could let more of it run in XLA."""
        if not self.executable.regions:
            return False
        return not self.verifications if self.has_gates else self.shapes.is_undecided(signature)

    def may_vary(self, signature: Signature) -> bool:
        """Whether a look at such a step would help to tell which sizes vary."""
        return any(
            not each.is_variation_known and signature not in dict(each.first_keys).values()
            for each in self.shapes.history.values()
        )

    def runs_in_xla(self, signature: Signature) -> bool:
        is_approved = any(each.approved for each in self.shapes.history.values())
        return is_approved if self.has_gates else signature in self.shapes.ready

    def call_for(self, signature: Signature) -> StepCall | None:
        is_ready = self.verifications if self.has_gates else signature in self.shapes.ready
        return self.call() if is_ready and self.executable.regions else None

    def call(self) -> StepCall:
        return step_call(self.executable, self.shapes.gates)

    def absorb(self, executable: Executable, verdict: Verdict, signature: Signature) -> None:
        has_gates, is_new = executable.layout is Layout.GATED, executable is not self.executable
        self.shapes.absorb(verdict, signature, has_gates, is_new)
        self.executable, self.plain_seconds = executable, verdict.plain_seconds
        self.verifications += 1
        self.findings.update(dict.fromkeys(verdict.findings))
        self.is_conclusive |= verdict.decision is Decision.APPROVED or bool(verdict.findings)
        if self._is_paused and has_gates:
            self.shapes.gates.mark_approved_keys(Mark.SUSPENDED)

    # Gates

    def take_kept_inputs(self) -> KeptInputs:
        inputs = KeptInputs([], [], [])
        for kept in self.shapes.gates.take_kept(self.executable.regions.values()):
            history = self.shapes.history.get(kept.region, UNTRIED)
            key = kept.region.key(gather_kept(kept.region, kept.values))
            if kept.flag:
                inputs.held_back.append(kept)
            elif key in history.approved:
                inputs.sampled.append(kept)
            elif not history.is_decided(key):
                inputs.new.append(kept)
        return inputs

    def sample(self, is_on: bool) -> None:
        """Has the gates keep the inputs of approved shapes too."""
        self._mute(False)
        if not self._is_paused:
            self.shapes.gates.mark_approved_keys(Mark.SAMPLED if is_on else Mark.APPROVED)

    def pause(self, is_paused: bool) -> None:
        """Has the gates run every region plain for now, where the function itself must stay."""
        if is_paused != self._is_paused:
            self.shapes.gates.mark_approved_keys(Mark.SUSPENDED if is_paused else Mark.APPROVED)
            self._is_paused = is_paused

    def note_fruitless(self, step: int) -> None:
        """The gates have kept inputs in step number `step`, and none was worth a trial."""
        self._fruitless.record(step)
        self.muted_steps += self._fruitless.steps_to_wait(step + 1)

    def mute_from(self, step: int) -> int:
        """Returns for how many steps, from number `step` on, the gates keep no inputs."""
        steps = self._fruitless.steps_to_wait(step)
        self._mute(bool(steps))
        return steps

    def _mute(self, is_muted: bool) -> None:
        if is_muted != self._is_muted:
            for region in self.executable.regions.values():
                if is_muted:
                    self.shapes.gates.close(region)
                elif not self.shapes.history.get(region, UNTRIED).is_closed:
                    self.shapes.gates.reopen(region)
            self._is_muted = is_muted

    def stop_using_xla(self) -> None:
        """For a plan whose function has to go on running the steps."""
        for region in self.executable.regions.values():
            self.shapes.gates.close(region, revoke=True)
