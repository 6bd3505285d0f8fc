"""Runs several steps of one session in one call, once that is verified and has proved faster."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable, MutableSequence
from typing import Any, NamedTuple

import tensorflow as tf

from keras_xla_guard._build.executable import Executable
from keras_xla_guard._build.merged import Block, MergedSteps, Tensors
from keras_xla_guard._choose.choice import Choice
from keras_xla_guard._choose.chooser import Chooser, Rule
from keras_xla_guard._choose.merging import MergingRace, Proposal, proposal_for
from keras_xla_guard._faults import let_through
from keras_xla_guard._graph import op_types
from keras_xla_guard._report.findings import Finding, fault_finding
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
# A shape that more than this share of the steps has.
_USUAL = 0.5
# A proposal's saving is an estimate, so only this part of it counts against a measured time.
_TRUST_IN_A_PROPOSAL = 0.5
# Single steps that cost a job less than this are not worth a finding.
_LEAST_LOSS_SECONDS = 0.1


class Upcoming(NamedTuple):
    """The steps of an epoch that nothing watches, from the present one on."""

    steps: int
    # How many of them in a row, up to a limit, have the present one's shapes.
    count_alike: Callable[[int], int]
    # The arguments of that many, stacked, with room for as many as the second number says.
    stack: Callable[[int, int], Tensors]
    # As in `Block`.
    loss: int | None
    # Gets the results of the steps that are made.
    results: MutableSequence[Any]


@dataclasses.dataclass
class _Merging:
    """The merged form of one plan for one signature, and how it compares with single steps."""

    # None for the plain graph.
    executable: Executable | None
    signature: Signature
    steps: MergedSteps | None = None
    race: MergingRace = dataclasses.field(default_factory=MergingRace)
    attempts: int = 0


class Merger:
    """It serves the plain graph and the chosen plan. `run` needs no lock of the session's."""

    def __init__(self, trace: Trace, plans: Plans, chooser: Chooser, is_on_a_cpu: bool) -> None:
        self._trace, self._plans, self._chooser = trace, plans, chooser
        self._is_on_a_cpu = is_on_a_cpu
        ops = trace.scan.op_counts
        self._writes = any(op_types.writes_a_variable(op) or op in STATELESS for op in ops)
        self._slot = WorkSlot()
        self._slot.allow_waiting(0.0)
        # By whether they use XLA.
        self._mergings: dict[bool, _Merging] = {}
        # The route of the latest look, and what may stand in for it. They change together, since
        # a step on another thread may have other shapes.
        self._latest: tuple[Route | None, _Merging | None] = None, None
        self._next_look = self._next_forecast = 0.0
        # What a loop in XLA would be, while plans still race on single steps.
        self._loop: Proposal | None = None
        self._fault: Finding | None = None
        # What keeps steps single: something about the job, and something about the step.
        self._job_obstacle = self._step_obstacle = ""
        self._inputs = 0

    @property
    def findings(self) -> tuple[Finding, ...]:
        return tuple(filter(None, [self._fault, self._speed_up(), self._loss()]))

    def _speed_up(self) -> Finding | None:
        winners = [each for each in self._mergings.values() if each.race.has_won]
        best = max(winners, key=lambda each: each.executable is not None, default=None)
        if not (best and best.steps and best.race.ratio):
            return None
        how = "" if best.executable else ", without XLA"
        speed = f"{1 / best.race.ratio:.2f} times as fast"
        return Finding(
            "steps-merged", detail=f"Runs up to {best.steps.size} steps in one call{how}: {speed}."
        )

    def _loss(self) -> Finding | None:
        chooser, obstacle = self._chooser, self._job_obstacle or self._step_obstacle
        seconds = chooser.usage.step_seconds(chooser.tuner.champion.uses_xla)
        proposal = proposal_for(seconds, self._inputs, 0, not self._writes, self._is_on_a_cpu)
        if not (obstacle and proposal):
            return None
        if proposal.saving * seconds * chooser.usage.steps < _LEAST_LOSS_SECONDS:
            return None
        cost = f"By an estimate, that costs {round(proposal.saving, 1):.0%} of each step."
        return Finding("steps-single", detail=f"{obstacle} {cost}")

    def note_job(self, call: Call) -> None:
        self._job_obstacle, self._inputs = call.outlook.why_single, len(call.inputs)

    def wants_a_look(self, route: Route) -> bool:
        return route is not self._latest[0] or time.perf_counter() >= self._next_look

    def look(self, call: Call, route: Route, upcoming: Upcoming, is_at_rest: bool) -> None:
        """Takes in finished work, and starts what is due.

        XLA compiles a loop only once the choice of a plan `is_at_rest`.
        """
        self._latest, self._next_look = (route, None), time.perf_counter() + _SECONDS_BETWEEN_LOOKS
        chooser = self._chooser
        if (done := self._slot.collect()) is not None:
            chooser.charge(done.seconds, done.was_in_background)
        if chooser.rule is not Rule.TIMED or self._trace.has_pinned_streams or self._plans.stock:
            return
        candidate = self._plans.candidates.get(route.choice)
        executable = candidate.executable if candidate else None
        merging = self._merging_of(executable, call.signature)
        is_usual = chooser.usage.frequency(call.signature) > _USUAL
        is_free = executable is None or (is_at_rest and not self._slot.is_taken)
        if is_free and is_usual and route.choice == chooser.tuner.champion:
            merging = merging or _Merging(executable, call.signature)
            self._mergings[executable is not None] = merging
            if merging.steps is None and merging.attempts < _MOST_ATTEMPTS:
                self._prepare(call, merging, upcoming)
        if executable is not None and not (merging and merging.steps):
            merging = self._plain_if_faster_than(route.choice, call.signature)
        self._latest = route, merging

    def _merging_of(self, executable: Executable | None, signature: Signature) -> _Merging | None:
        merging = self._mergings.get(executable is not None)
        fits = merging and merging.executable is executable and merging.signature == signature
        return merging if fits else None

    def _plain_if_faster_than(self, choice: Choice, signature: Signature) -> _Merging | None:
        """Merged plain steps often beat single ones in XLA, and so go on until those are merged."""
        plain, share = self._merging_of(None, signature), self._chooser.tuner.search.share(choice)
        is_faster = plain and plain.race.has_won and (plain.race.ratio or 1) < (share or 0)
        return plain if is_faster else None

    def wants_a_forecast(self) -> bool:
        is_open = self._writes and self._loop is None and self._chooser.is_challenged
        return is_open and time.perf_counter() >= self._next_forecast

    def forecast(self, call: Call, upcoming: Upcoming) -> None:
        """Finds out, while plans are still being chosen, whether a loop would be worth having."""
        chooser = self._chooser
        self._next_forecast = time.perf_counter() + _SECONDS_BETWEEN_LOOKS
        if chooser.usage.frequency(call.signature) > _USUAL:
            in_xla = chooser.tuner.champion.uses_xla
            self._loop = self._proposal(call, in_xla, chooser.budget.cost, upcoming)
            self.favour_plans_that_merge()

    def favour_plans_that_merge(self) -> None:
        """Tells a race which of its plans could run their steps in a loop."""
        tuner = self._chooser.tuner
        for choice in (tuner.champion, tuner.challenger):
            candidate = self._plans.candidates.get(choice)
            if self._loop and candidate and merging_work.can_run_in_a_loop(candidate.executable):
                tuner.expect_merging(choice, 1 - _TRUST_IN_A_PROPOSAL * self._loop.saving)

    def _proposal(
        self, call: Call, in_xla: bool, cost: float, upcoming: Upcoming
    ) -> Proposal | None:
        """None unless the upcoming steps can be merged, and the job can pay `cost` for that."""
        budget = self._chooser.budget
        seconds = budget.usage.step_seconds(in_xla, call.signature)
        if upcoming.steps < _BATCHES_TO_VERIFY:
            return None
        size = sum(each.shape.num_elements() * each.dtype.size for each in upcoming.stack(1, 1))
        proposal = proposal_for(
            seconds, len(call.inputs), size, not self._writes, self._is_on_a_cpu
        )
        if proposal is None or not budget.allows(call.outlook, seconds, proposal.saving, 1.0, cost):
            return None
        return proposal if upcoming.count_alike(_BATCHES_TO_VERIFY) == _BATCHES_TO_VERIFY else None

    def _prepare(self, call: Call, merging: _Merging, upcoming: Upcoming) -> None:
        budget, executable = self._chooser.budget, merging.executable
        compiles = self._writes and executable is not None
        cost = budget.cost if compiles else budget.set_up_seconds
        if (proposal := self._proposal(call, executable is not None, cost, upcoming)) is None:
            return
        self._step_obstacle = merging_work.why_single(self._trace.graph, self._writes)
        merging.attempts += _MOST_ATTEMPTS if self._step_obstacle else 1
        if self._step_obstacle:
            return
        block = Block(upcoming.stack(_BATCHES_TO_VERIFY, proposal.size), _BATCHES_TO_VERIFY)
        inputs = self._plans.snapshot(call, (), True).inputs if compiles else call.inputs
        build: Callable[..., Any] = merging_work.side_by_side
        if self._writes:
            build = merging_work.in_a_loop if compiles else merging_work.in_a_plain_loop
        captures = inputs[len(block.batches) :]
        work = functools.partial(self._build, build, executable, proposal, block, captures)
        if executable is None:
            # It takes a moment, and the worker thread may be busy with XLA for seconds.
            merging.steps = work()
        else:
            self._slot.start(Work(work, functools.partial(setattr, merging, "steps")))

    def _build(self, build: Callable[..., Any], *arguments: Any) -> MergedSteps | None:
        """A fault here costs only the merging, and leaves single steps in XLA."""
        try:
            return build(self._trace, *arguments)
        except Exception as error:
            let_through(error)
            self._fault = fault_finding(error)
            return None

    def run(self, route: Route, inputs: list[tf.Tensor], upcoming: Upcoming) -> None:
        fitting, merging = self._latest
        if merging is None or merging.steps is None or route is not fitting:
            return
        merged, race = merging.steps, merging.race
        if race.ratio is None and background.is_busy():
            # No time would be fair now. A block at least leaves Python to the worker thread.
            wanted = min(merged.size, upcoming.steps)
        else:
            wanted = race.steps_to_merge(time.perf_counter(), upcoming.steps, merged.size)
        steps = upcoming.count_alike(wanted) if wanted > 1 else 0
        # Side by side, the places that no batch fills cost as much as the others.
        if steps >= (_LEAST_IN_A_LOOP if self._writes else merged.size * (race.ratio or 1)):
            block = Block(upcoming.stack(steps, merged.size), steps, upcoming.loss)
            captures = self._plans.with_streams(inputs[len(block.batches) :])
            merged.run(block, captures, upcoming.results)
