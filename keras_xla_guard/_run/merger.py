"""Runs several steps of one session in one call, once that is verified and has proved faster."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from keras_xla_guard._build.executable import Executable
from keras_xla_guard._build.merged import MergedSteps, Tensors
from keras_xla_guard._choose.chooser import Chooser
from keras_xla_guard._choose.merging import MergingRace, Proposal, proposal_for
from keras_xla_guard._graph import op_types
from keras_xla_guard._report.findings import Finding
from keras_xla_guard._run import background, merging_work
from keras_xla_guard._run.plans import Plans
from keras_xla_guard._run.routes import Route
from keras_xla_guard._run.step import Call
from keras_xla_guard._run.trace import Trace
from keras_xla_guard._run.work_slot import Work, WorkSlot
from keras_xla_guard._trace.streams import STATELESS
from keras_xla_guard._trial.history import Signature

_SECONDS_BETWEEN_LOOKS = 0.1
_BATCHES_TO_VERIFY = _LEAST_IN_A_LOOP = 3
# One batch may fail for reasons of its own, such as a check that it trips.
_MOST_ATTEMPTS = 2
_USUAL = 0.5
# A proposal's saving is an estimate, so only this part of it counts against a measured time.
_TRUST_IN_A_PROPOSAL = 0.5


class Upcoming(NamedTuple):
    """The steps of an epoch that nothing watches, from the present one on."""

    steps: int
    # The arguments of up to that many of them, as long as their shapes are the present one's.
    batches: Callable[[int], list[Tensors]]
    keeps_every_result: bool


class Merger:
    """It serves one plan and one signature at a time. `run` needs no lock of the session's."""

    def __init__(self, trace: Trace, plans: Plans, chooser: Chooser, is_on_a_cpu: bool) -> None:
        self._trace, self._plans, self._chooser = trace, plans, chooser
        self._is_on_a_cpu = is_on_a_cpu
        ops = trace.scan.op_counts
        self._writes = any(op_types.writes_a_variable(op) or op in STATELESS for op in ops)
        self._slot = WorkSlot()
        self._slot.allow_waiting(0.0)
        # The executable, or None for plain, and the signature that `_merged` is or will be for.
        self._subject: tuple[Executable | None, Signature] | None = None
        self._merged: MergedSteps | None = None
        self._race, self._attempts = MergingRace(), 0
        # The route of the latest look, and what may stand in for it. They change together, since
        # a step on another thread may have other shapes.
        self._latest: tuple[Route | None, MergedSteps | None] = None, None
        self._next_look = 0.0
        # What a loop in XLA would be, for a step that has no other way to merge.
        self._loop: Proposal | None = None
        self._next_forecast = 0.0

    @property
    def findings(self) -> tuple[Finding, ...]:
        ratio, champion = self._race.ratio, self._plans.candidates.get(self._chooser.tuner.champion)
        is_current = self._subject and self._subject[0] is (champion and champion.executable)
        if not (self._merged and ratio and self._race.has_won and is_current):
            return ()
        detail = f"Runs up to {self._merged.size} steps in one call: {1 / ratio:.2f} times as fast."
        return (Finding("steps-merged", detail=detail),)

    def wants_a_look(self, route: Route) -> bool:
        return route is not self._latest[0] or time.perf_counter() >= self._next_look

    def look(self, call: Call, route: Route, upcoming: Upcoming, is_at_rest: bool) -> None:
        """Takes in finished work, and starts what is due if the choice of a plan `is_at_rest`."""
        self._latest, self._next_look = (route, None), time.perf_counter() + _SECONDS_BETWEEN_LOOKS
        if (done := self._slot.collect()) is not None:
            self._chooser.charge(done.seconds, done.was_in_background)
        candidate = self._plans.candidates.get(route.choice)
        subject = candidate.executable if candidate else None, call.signature
        is_usual = self._chooser.usage.frequency(call.signature) > _USUAL
        is_free = is_at_rest and not self._slot.is_taken
        if is_free and is_usual and route.choice == self._chooser.tuner.champion:
            if subject != self._subject:
                self._subject, self._merged, self._attempts = subject, None, 0
                self._race = MergingRace()
            if self._merged is None and self._attempts < _MOST_ATTEMPTS:
                self._prepare(call, subject[0], upcoming)
        if is_free and subject == self._subject:
            self._latest = route, self._merged

    def wants_a_forecast(self) -> bool:
        is_open = self._writes and self._loop is None and self._chooser.is_challenged
        return is_open and time.perf_counter() >= self._next_forecast

    def forecast(self, call: Call, upcoming: Upcoming) -> None:
        """Finds out, while plans are still being chosen, whether a loop would be worth having."""
        chooser = self._chooser
        self._next_forecast = time.perf_counter() + _SECONDS_BETWEEN_LOOKS
        if chooser.usage.frequency(call.signature) > _USUAL:
            self._loop = self._proposal(call, chooser.tuner.champion.uses_xla, upcoming)
            self.favour_plans_that_merge()

    def favour_plans_that_merge(self) -> None:
        """Tells a race which of its plans could run their steps in a loop."""
        tuner = self._chooser.tuner
        for choice in (tuner.champion, tuner.challenger):
            candidate = self._plans.candidates.get(choice)
            if self._loop and candidate and merging_work.can_run_in_a_loop(candidate.executable):
                tuner.expect_merging(choice, 1 - _TRUST_IN_A_PROPOSAL * self._loop.saving)

    def _proposal(self, call: Call, in_xla: bool, upcoming: Upcoming) -> Proposal | None:
        """None unless the upcoming steps can be merged, and the job can pay for that."""
        if self._writes and upcoming.keeps_every_result:
            return None
        budget = self._chooser.budget
        seconds = budget.usage.step_seconds(in_xla, call.signature)
        size = sum(each.shape.num_elements() * each.dtype.size for each in upcoming.batches(1)[0])
        proposal = proposal_for(
            seconds, len(call.inputs), size, not self._writes, self._is_on_a_cpu
        )
        cost = budget.cost if self._writes else 2 * budget.set_up_seconds
        if proposal is None or not budget.allows(call.outlook, seconds, proposal.saving, 1.0, cost):
            return None
        batches = upcoming.batches(min(_BATCHES_TO_VERIFY, upcoming.steps))
        return proposal if len(batches) == _BATCHES_TO_VERIFY else None

    def _prepare(self, call: Call, executable: Executable | None, upcoming: Upcoming) -> None:
        if self._writes and executable is None:
            return
        if (proposal := self._proposal(call, executable is not None, upcoming)) is None:
            return
        batches = upcoming.batches(_BATCHES_TO_VERIFY)
        self._attempts += 1
        if executable is None or not self._writes:
            build = functools.partial(merging_work.side_by_side, self._trace, executable, proposal)
            inputs = call.inputs
        else:
            build = functools.partial(merging_work.in_a_loop, self._trace, executable, proposal)
            inputs = self._plans.snapshot(call, (), outlasts_the_step=True).inputs
        captures = inputs[len(batches[0]) :]
        self._slot.start(Work(functools.partial(build, batches, captures), self._absorb))

    def _absorb(self, merged: MergedSteps | None) -> None:
        self._merged = merged

    def run(self, route: Route, inputs: list[tf.Tensor], upcoming: Upcoming) -> Sequence[Tensors]:
        """The results of the steps that it has made, which may be none."""
        (fitting, merged), race = self._latest, self._race
        if merged is None or route is not fitting or (race.ratio is None and background.is_busy()):
            return ()
        wanted = race.steps_to_merge(time.perf_counter(), upcoming.steps, merged.size)
        batches = upcoming.batches(wanted) if wanted > 1 else []
        # Side by side, the places that no batch fills cost as much as the others.
        if len(batches) < (_LEAST_IN_A_LOOP if self._writes else merged.size * (race.ratio or 1)):
            return ()
        return merged.run(batches, self._plans.with_streams(inputs[len(batches[0]) :]))
