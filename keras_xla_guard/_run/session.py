"""Decides how each step of one trace runs, under one setting of device and determinism.

A real step never launches XLA on shapes that have not been verified. The session asks for the next
piece of work, takes in its result, and hands out routes. It is the only state here that changes
with every step, and one lock guards it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from keras_xla_guard._build.executable import Executable
from keras_xla_guard._build.gates import Kept, Mark
from keras_xla_guard._choose import budget, memory, outcome
from keras_xla_guard._choose.autotuner import Autotuner, Search, State
from keras_xla_guard._choose.choice import MOST_XLA, PLAIN, Choice
from keras_xla_guard._choose.usage import Usage
from keras_xla_guard._compat import tf_internals
from keras_xla_guard._compat.tf_internals import FlatCall
from keras_xla_guard._diagnose.target import Target
from keras_xla_guard._graph import op_types
from keras_xla_guard._graph.definition import define
from keras_xla_guard._graph.function import Function
from keras_xla_guard._options import Options
from keras_xla_guard._report.findings import Finding, fault_finding
from keras_xla_guard._rewrite.check_order import write_after_checks
from keras_xla_guard._rewrite.checks import NOT_FINITE
from keras_xla_guard._run import work
from keras_xla_guard._run.candidate import Candidate
from keras_xla_guard._run.monitor import Monitor
from keras_xla_guard._run.recall import Recall
from keras_xla_guard._run.routes import FOR_GOOD, HeldBack, Route, RouteBook, StepCall
from keras_xla_guard._run.state import SessionState
from keras_xla_guard._run.step import Step
from keras_xla_guard._run.trace import Planning, Trace
from keras_xla_guard._trial.history import Signature
from keras_xla_guard._trial.snapshot import Snapshot
from keras_xla_guard._trial.verify import Depth, Occasion, Request, Verdict

# Where no clock may decide, an evaluation or prediction of fewer steps is not compiled.
_STEPS_OF_A_SHORT_JOB = 100
_STEPS_ALWAYS_TIMED = 16
# Between races, one step in this many is timed. A prime, since shapes often come in cycles.
_TIMING_STRIDE = 17
# A challenger that this many batches could not verify is given up.
_MOST_VERIFICATIONS = 4


class Call(NamedTuple):
    signature: Signature
    inputs: list[tf.Tensor]
    # How many more steps of this trace the running job will make, if that is known.
    steps_left: float | None = None
    # False once the function's other traces have used up `max_shapes`, or for a rare trace.
    may_compile: bool = True


class _Work(NamedTuple):
    run: Callable[[], Any]
    # Takes the result, and the seconds that it took.
    absorb: Callable[[Any, float], None]


class Session:
    def __init__(
        self,
        trace: Trace,
        target: Target,
        options: Options,
        step: Step,
        announce: Callable[[], None],
    ) -> None:
        """`announce` tells the user that a compilation starts."""
        self._trace, self._target, self._options, self._step = trace, target, options, step
        self._announce, self._lock = announce, threading.RLock()
        # Whether a call returns before its work is done.
        self.is_asynchronous = bool(tf.config.list_logical_devices("GPU"))
        self._plain = trace.last_rung(target.default_device)
        self.routes, self._usage = RouteBook(), Usage()
        self.state, self._monitor = SessionState(), Monitor()
        self._planning: Planning | None = None
        self._tuner = Autotuner.settled_on(PLAIN)
        self._candidates: dict[Choice, Candidate] = {}
        self._recall: Recall | None = None
        self._fault: Finding | None = None
        self._seconds_before_challenge = 0.0
        self._seconds, self._last_cost = 0.0, budget.estimated_cost(trace.scan.size)
        self._is_recalled = self._is_short = self._has_run_plain = False
        # The plan that the first step took, where a sampler's stream ties all later steps to it.
        self._pinned: Choice | None = None

    def route(self, call: Call) -> Route:
        """Does the work that is due before this step, and says how to run it."""
        with self._working():
            self.routes.tally(self._usage)
            self._usage.count(call.signature)
            self._advance(call)
        with self._lock:
            return self._issue(call.signature)

    def record(self, call: Call, route: Route, seconds: float) -> None:
        """Takes note of a step that has run."""
        with self._working():
            tuner, candidate = self._tuner, self._candidates.get(route.choice)
            if candidate is not None:
                candidate.is_conclusive = True
            if route.choice.uses_xla:
                self._monitor.step_seconds = seconds
            if not route.is_timed:
                return
            if route.choice == tuner.champion:
                self._usage.record(call.signature, seconds)
            if tuner.state is State.RACING and self._is_raced(call.signature):
                tuner.record(route.choice, call.signature, seconds)
                if tuner.state is not State.RACING:
                    self._end_race(call)

    def try_kept_inputs(self, call: Call, choice: Choice) -> bool:
        """Tries the regions that have kept their inputs. Returns whether the step was typical."""
        with self._working():
            self.routes.tally(self._usage)
            candidate = self._candidates.get(choice)
            if candidate is None:
                return False
            held_back, sampled, due, to_note = candidate.take_kept_inputs(call.signature)
            candidate.is_conclusive = True
            if held_back:
                self._look_into(candidate, call, max(each.flag for each in held_back), held_back)
            if sampled:
                candidate.shapes.gates.mark_approved_keys(Mark.APPROVED)
                self._do(self._verification(candidate, call, sampled, Occasion.SPOT_CHECK))
            if due or to_note:
                self._do(self._verification(candidate, call, due or to_note, compiles=bool(due)))
            return not (held_back or sampled or due)
        return False

    def fallback(self, call: Call, choice: Choice, held_back: HeldBack) -> FlatCall:
        """What runs a step that XLA has held back."""
        if isinstance(held_back.cause, int):
            with self._working():
                self.routes.tally(self._usage)
                if choice in self._candidates:
                    self._look_into(self._candidates[choice], call, held_back.cause, ())
                if held_back.cause != NOT_FINITE:
                    return self._checked_plain
        return self._plain

    def _look_into(self, candidate: Candidate, call: Call, flag: int, kept: Sequence[Kept]) -> None:
        if self._monitor.is_worth_a_look(self._usage.steps, flag) and self._options.verify:
            self._do(self._verification(candidate, call, kept, Occasion.HELD_BACK))
        self.routes.clear(self._usage)

    def give_up(self, error: Exception) -> None:
        """A fault in the guard costs only speed."""
        with self._lock:
            self._fault = self._fault or fault_finding(error)
            self.routes.clear(self._usage)
            pinned = self._candidates.get(self._pinned or PLAIN)
            self._candidates = {self._tuner.champion: pinned} if pinned else {}
            if pinned is not None:
                pinned.stop_using_xla()
            self.state = SessionState(findings=(self._fault,), is_conclusive=True)

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        with self._lock, tf_internals.unobserved():
            try:
                yield
                self._publish()
            except Exception as error:
                self.give_up(error)

    # Work

    def _advance(self, call: Call) -> None:
        if self._fault is not None or self._pinned == PLAIN:
            return
        if self._planning is None:
            if not call.may_compile or not self._is_time_to_plan(call):
                return
            planning = functools.partial(work.plan, self._trace, self._target, self._options)
            self._do(_Work(planning, self._adopt_planning))
        tuner = self._tuner
        self._challenge(call)
        is_challenged = tuner.state in (State.PREPARING, State.RACING)
        for choice in [tuner.champion, *[tuner.challenger] * is_challenged]:
            if choice.uses_xla:
                self._make_ready(choice, call)
        if tuner.state is State.PREPARING:
            self._start_race_if_ready(call)
        elif self._steps_to_spot_check(call.signature) == 0 and tuner.state is not State.RACING:
            champion = self._candidates[tuner.champion]
            if champion.has_gates:
                champion.shapes.gates.mark_approved_keys(Mark.SAMPLED)
            else:
                self._do(self._verification(champion, call, (), Occasion.SPOT_CHECK))

    def _steps_to_spot_check(self, signature: Signature) -> int:
        champion, steps = self._candidates.get(self._tuner.champion), self._usage.steps
        if not self._options.verify or champion is None or not champion.can_be_compared(signature):
            return FOR_GOOD
        return self._monitor.plain_steps_ahead(steps) or self._monitor.steps_to_spot_check(steps)

    def _make_ready(self, choice: Choice, call: Call) -> None:
        if choice not in self._candidates:
            assert self._planning is not None
            tuned = choice if self._options.mode == "auto" else None
            build = functools.partial(work.build, self._planning, tuned, self._recalled().entry)
            self._do(_Work(build, functools.partial(self._adopt_executable, choice)))
        candidate = self._candidates[choice]
        if candidate.lacks(call.signature) and candidate.shapes.is_step_due(call.signature):
            self._do(self._verification(candidate, call, ()))

    def _verification(
        self,
        candidate: Candidate,
        call: Call,
        kept: Sequence[Kept],
        occasion: Occasion = Occasion.NEW_SHAPES,
        compiles: bool = True,
    ) -> _Work:
        depth = Depth.COMPARE if self._options.verify else Depth.COMPILE
        request = Request(
            depth if compiles else Depth.NOTE,
            self._options.max_shapes,
            candidate.shapes.history,
            self._trace.plain_step(self._has_run_plain),
            needs_xla=self._step.wants_xla,
            has_run_plain=bool(kept) or self._usage.steps_with(call.signature) > 1,
            can_replan=self._pinned is None,
            occasion=occasion,
        )
        inputs = self._trace.stream_states(self._target.default_device).after(call.inputs)
        snapshot = Snapshot(call.signature, inputs, [(each.region, each.values) for each in kept])
        if compiles:
            self._announce()
        run = functools.partial(work.make_ready, candidate.executable, snapshot, request)
        return _Work(
            run, functools.partial(self._adopt_verdict, candidate, call.signature, occasion)
        )

    def _do(self, piece: _Work) -> None:
        start = time.perf_counter()
        try:
            result = piece.run()
        finally:
            seconds = time.perf_counter() - start
            self._seconds += seconds
        self.routes.clear(self._usage)
        piece.absorb(result, seconds)

    def _adopt_planning(self, result: tuple[Planning, Search], _: float) -> None:
        planning, search = result
        known = self._recalled().entry.search
        if self._options.mode != "auto":
            self._tuner = Autotuner.settled_on(MOST_XLA)
        elif self._reason_for_fixed_rule():
            self._tuner = Autotuner.settled_on(search.first_guess)
        else:
            self._tuner = Autotuner(known or search, (known and known.fastest) or PLAIN)
            self._is_recalled = known is not None
        self._planning = planning

    def _adopt_executable(self, choice: Choice, executable: Executable, _: float) -> None:
        # Where speed is the aim, a shape that may never return is seldom worth it.
        self._candidates[choice] = Candidate(executable, 2 if self._options.mode == "auto" else 8)

    def _adopt_verdict(
        self,
        candidate: Candidate,
        signature: Signature,
        occasion: Occasion,
        result: tuple[Executable, Verdict],
        seconds: float,
    ) -> None:
        executable, verdict = result
        if executable is not candidate.executable:
            self._monitor.forgive()
        candidate.absorb(executable, verdict, signature)
        spot_checks = self._monitor.spot_checks
        if occasion is Occasion.SPOT_CHECK:
            self._seconds -= seconds  # It is no part of the start-up.
            spot_checks.record(self._usage.steps, seconds, candidate.is_under_suspicion)
        elif verdict.approvals:
            spot_checks.expect(verdict.plain_seconds - budget.set_up_seconds(self._trace.scan.size))
        recall = self._recalled()
        recall.keep(recall.entry.with_failures_of(executable.policy, executable.prepared))

    def _recalled(self) -> Recall:
        if self._recall is None:
            key = memory.key_for(self._trace.graph, self._target, self._options)
            self._recall = Recall(key, self._options.cache_dir)
        return self._recall

    @functools.cached_property
    def _checked_plain(self) -> FlatCall:
        """The plain step, in which no weight is updated while a check may still fail."""
        assert self._planning is not None
        graph = self._planning.prepared.graph.copy()
        write_after_checks(graph)
        states = self._trace.stream_states(self._target.default_device)
        return states.feeding(Function(define(graph, "plain")))

    # The choice of a plan

    def _reason_for_fixed_rule(self) -> str:
        if self._target.deterministic:
            return "op determinism is on"
        if self._trace.has_pinned_streams:
            return "a seeded sampler cannot change plans"
        has_collectives = any(map(op_types.is_collective, self._trace.scan.op_counts))
        is_cluster = "job:localhost" not in self._target.default_device
        return "all workers must round alike" if has_collectives and is_cluster else ""

    def _is_time_to_plan(self, call: Call) -> bool:
        if self._options.mode != "auto" or self._trace.has_pinned_streams:
            return True
        left = call.steps_left
        if self._reason_for_fixed_rule():
            is_short = left is not None and max(left, self._usage.steps) < _STEPS_OF_A_SHORT_JOB
            self._is_short = is_short and not self._step.has_gradients
            return not self._is_short
        if self._options.cache_dir and self._recalled().is_from_disk:
            return True
        is_measured = self._usage.timed_steps >= budget.STEPS_TO_MEASURE
        self._is_short = left is not None and (is_measured or left < budget.STEPS_OF_A_LONG_LOOP)
        return budget.allows(self._last_cost, None, self._usage, left)

    def _challenge(self, call: Call) -> None:
        tuner = self._tuner
        if tuner.state is State.WAITING and (challenger := tuner.next_candidate) is not None:
            spent = self._seconds if tuner.search.times else None
            if budget.allows(self._last_cost, spent, self._usage, call.steps_left):
                tuner.prepare(challenger)
                self._seconds_before_challenge = self._seconds

    def _start_race_if_ready(self, call: Call) -> None:
        tuner, candidate = self._tuner, self._candidates.get(self._tuner.challenger)
        if self._is_raced(call.signature):
            tuner.start_race()
        elif candidate and (candidate.is_useless or candidate.verifications >= _MOST_VERIFICATIONS):
            tuner.drop_challenger()
            self._end_race(call)

    def _is_raced(self, signature: Signature) -> bool:
        sides = self._tuner.champion, self._tuner.challenger
        return all(self._call_for(choice, signature) is not None for choice in sides)

    def _end_race(self, call: Call) -> None:
        tuner, recall = self._tuner, self._recalled()
        self._last_cost, self._is_recalled = self._seconds - self._seconds_before_challenge, False
        if tuner.champion == tuner.challenger:
            # The winner was the faster of the two fastest so far.
            fastest, second = sorted(tuner.search.times.values())[:2]
            self._usage.rescale(fastest / second)
        self._candidates = {c: each for c, each in self._candidates.items() if c == tuner.champion}
        self.routes.clear(self._usage)
        recall.keep(dataclasses.replace(recall.entry, search=tuner.search))
        self._challenge(call)

    # Routes

    def _call_for(self, choice: Choice, signature: Signature) -> StepCall | None:
        if not choice.uses_xla:
            return self._plain
        call = self._candidates[choice].call_for(signature) if choice in self._candidates else None
        states = self._trace.stream_states(self._target.default_device)
        return call and states.feeding(call)

    def _issue(self, signature: Signature) -> Route:
        tuner = self._tuner
        calls = ((each, self._call_for(each, signature)) for each in (tuner.turn, tuner.champion))
        choice, call = next((pair for pair in calls if pair[1]), (PLAIN, None))
        pause = self._monitor.plain_steps_ahead(self._usage.steps) if choice.uses_xla else 0
        if self._pinned is not None and self._pinned.uses_xla:
            self._candidates[choice].pause(bool(pause))
        elif pause:
            return self.routes.issue(signature, Route(self._plain, PLAIN, pause - 1))
        route = Route(call or self._plain, choice)
        self._has_run_plain |= choice == PLAIN
        if self._trace.has_pinned_streams:
            self._pinned = choice
        is_timing = self._options.mode == "auto" and not self._reason_for_fixed_rule()
        is_open = self._planning is None or tuner.state is not State.SETTLED
        champion = self._candidates.get(tuner.champion)
        if self._fault is not None or self._pinned == PLAIN:
            route.steps_left = FOR_GOOD
        elif is_timing and (is_open or not self._usage.step_seconds):
            route.is_timed = True
            is_waiting = tuner.state not in (State.PREPARING, State.RACING)
            if is_waiting and self._usage.timed_steps >= _STEPS_ALWAYS_TIMED:
                route.steps_left = _TIMING_STRIDE - 1
        elif not is_open and not (champion and champion.lacks(signature)):
            route.steps_left = FOR_GOOD
        if choice.uses_xla and self._fault is None:
            wait = max((pause or self._steps_to_spot_check(signature)) - 1, 0)
            route.steps_left = min(route.steps_left, wait)
        return self.routes.issue(signature, route)

    # Reports

    def _publish(self) -> None:
        if self._fault is not None:
            return
        tuner, champion = self._tuner, self._candidates.get(self._tuner.champion)
        is_challenged = tuner.state in (State.PREPARING, State.RACING)
        state = SessionState(
            champion.executable if champion else None,
            champion.shapes.history if champion else {},
            self._standing(),
            (
                *(champion.findings if champion else ()),
                *(self._recall.findings if self._recall else ()),
            ),
            outcome.timings(tuner, self._usage.step_seconds),
            self._seconds,
            self._planning.matched_outside if self._planning else frozenset(),
            is_conclusive=not is_challenged and (champion is None or champion.is_conclusive),
        )
        if state != self.state:
            self.state = state

    def _standing(self) -> Finding | None:
        tuner = self._tuner
        if self._options.mode != "auto":
            return None
        if self._planning is None:
            return Finding("too-short") if self._is_short else None
        if reason := self._reason_for_fixed_rule():
            detail = f"Chose {tuner.champion.name} by a fixed rule, as {reason}."
            return Finding("plan-chosen", detail=detail)
        if tuner.state in (State.PREPARING, State.RACING):
            return Finding("still-timing", detail=outcome.so_far(tuner, self._seconds))
        seconds = self._usage.step_seconds
        detail = outcome.in_words(tuner, seconds, self._seconds, self._is_recalled)
        return Finding("plan-chosen", detail=detail)
