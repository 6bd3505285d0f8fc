"""Decides how each step of one trace runs, under one setting of device and determinism.

A real step never launches XLA on shapes that have not been verified. The session asks for the next
piece of work, has it done, takes in its result, and hands out routes. One lock guards all that.
"""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import tensorflow as tf

from keras_xla_guard._build.gates import Kept
from keras_xla_guard._choose import memory
from keras_xla_guard._choose.autotuner import State
from keras_xla_guard._choose.budget import Budget
from keras_xla_guard._choose.choice import MOST_XLA, PLAIN, Choice
from keras_xla_guard._choose.chooser import Chooser, Rule
from keras_xla_guard._compat import tf_internals
from keras_xla_guard._compat.tf_internals import FlatCall
from keras_xla_guard._diagnose.target import Target
from keras_xla_guard._faults import let_through
from keras_xla_guard._graph import op_types
from keras_xla_guard._options import Options
from keras_xla_guard._report.findings import Finding, fault_finding
from keras_xla_guard._rewrite.checks import NOT_FINITE
from keras_xla_guard._run import background
from keras_xla_guard._run.candidate import Candidate
from keras_xla_guard._run.merger import Merger, Upcoming
from keras_xla_guard._run.monitor import Monitor
from keras_xla_guard._run.plans import Plans
from keras_xla_guard._run.recording import Recording
from keras_xla_guard._run.router import Router
from keras_xla_guard._run.routes import HeldBack, Route, unsupervised
from keras_xla_guard._run.shape_cache import is_due_without_a_clock
from keras_xla_guard._run.state import SessionState, state_of
from keras_xla_guard._run.step import Call, Priority, Step, Unguarded
from keras_xla_guard._run.stopwatch import Stopwatch
from keras_xla_guard._run.trace import Trace
from keras_xla_guard._run.work_slot import Work, WorkSlot
from keras_xla_guard._trial.history import UNTRIED, Signature
from keras_xla_guard._trial.snapshot import gather_kept
from keras_xla_guard._trial.verify import Depth, Occasion, Request
from keras_xla_guard._trial.whole_step import can_be_replayed

# A challenger that this many batches could not verify is given up.
_MOST_VERIFICATIONS = 4
# The share of a slow step for which it waits for XLA, rather than run plain once more.
_PATIENCE = 0.1


class Session:
    def __init__(
        self,
        trace: Trace,
        target: Target,
        options: Options,
        step: Step,
        announce: Callable[[bool], None],
    ) -> None:
        """`announce` tells the user that a compilation starts, or with True that it is reused."""
        self._trace, self._options, self._step = trace, options, step
        self._announce, self._lock = announce, threading.RLock()
        self._plans = Plans(trace, target, options)
        self._slot, self._monitor = WorkSlot(), Monitor()
        account, is_cpu = memory.account_of(trace.architecture), target.device_type == "CPU"
        budget = Budget(trace.scan.op_counts, is_cpu, account, tf_internals.uses_onednn())
        reason = _reason_for_fixed_rule(trace, target)
        rule = Rule.MOST_XLA if options.mode != "auto" else Rule.FIXED if reason else Rule.TIMED
        self._chooser, self._usage = Chooser(rule, budget, reason), budget.usage
        has_a_gpu = bool(tf.config.list_logical_devices("GPU"))
        self._stopwatch = Stopwatch(tf.test.experimental.sync_devices if has_a_gpu else None)
        self._router = Router(
            self._plans, self._chooser, self._monitor, trace.has_pinned_streams, options.verify
        )
        self.merger = Merger(trace, self._plans, self._chooser, is_cpu)
        self.state = SessionState()
        self._fault: Finding | None = None
        self._recording: Recording | None = None
        self._has_ended, self._step_start = False, 0.0

    @property
    def routes(self) -> Mapping[Signature, Route]:
        return self._router.book.by_signature

    def route(self, call: Call) -> Route:
        """Does or starts the work that is due before this step, and says how to run it."""
        with self._working():
            self._has_ended = False
            self._router.count_steps()
            self._usage.count(call.signature, in_xla=False)
            self._chooser.budget.book(call.outlook)
            self.merger.note_job(call)
            self._advance(call)
        with self._lock:
            return self._router.issue(call.signature, self._slot.is_taken)

    def start_step(self, route: Route) -> None:
        """Right before the call, since the guard's own work would blur the time of a short step."""
        with self._lock:
            self._step_start = time.perf_counter()
            # Work on the other thread would spoil the time, and so is not worth a wait.
            if route.is_timed and not background.is_busy():
                self._stopwatch.start_step(route.choice)
            else:
                self._stopwatch.discard_lap()
            if self._stopwatch.needs_the_next_step:
                self._router.revoke()

    def record(self, call: Call, route: Route, outputs: list[tf.Tensor]) -> None:
        """Takes note of a step that has run."""
        with self._working():
            seconds = self._stopwatch.end_step()
            chooser, candidate = self._chooser, self._plans.candidates.get(route.choice)
            if candidate is not None:
                candidate.is_conclusive = True
                self._monitor.step_seconds = seconds or time.perf_counter() - self._step_start
            if seconds is not None and not background.is_busy():
                is_raced = self._router.is_raced(call.signature)
                if chooser.record(route.choice, call.signature, seconds, is_raced):
                    self._end_race(call)
            if self._recording is not None and self._usage.steps == 1:
                self._recording.finish(outputs)
                # The first step counts as timed only if it was slow.
                self._recording = self._recording if self._usage.timed_steps else None

    def forecast_merging(self, call: Call, upcoming: Upcoming) -> None:
        with self._working():
            self.merger.forecast(call, upcoming)

    def look_at_merging(self, call: Call, route: Route, upcoming: Upcoming) -> None:
        with self._working():
            self._router.count_steps()
            is_busy = self._slot.is_taken or self._chooser.is_challenged
            if self._fault is None:
                self.merger.look(call, route, upcoming, is_at_rest=not is_busy)

    def try_kept_inputs(self, call: Call, choice: Choice) -> bool:
        """Tries the regions that have kept their inputs. Returns whether the step was typical."""
        with self._working():
            self._router.count_steps()
            self._collect()
            choice = self._router.pinned or choice
            candidate = self._plans.candidates.get(choice)
            if candidate is None:
                return False
            held_back, sampled, new = candidate.take_kept_inputs()
            candidate.is_conclusive = True
            if held_back:
                self._look_into(choice, call, max(each.flag for each in held_back), held_back)
            if sampled:
                candidate.sample(False)
                self._verify(choice, call, sampled, Occasion.SPOT_CHECK)
            is_typical = not self._try_new_shapes(choice, call, new) if new else True
            return is_typical and not (held_back or sampled)
        return False

    def fallback(self, call: Call, choice: Choice, held_back: HeldBack) -> FlatCall:
        """What runs a step that XLA has held back."""
        self._stopwatch.discard_lap()
        if isinstance(held_back.cause, int):
            with self._working():
                self._router.count_steps()
                if choice in self._plans.candidates:
                    self._look_into(choice, call, held_back.cause, ())
                if held_back.cause != NOT_FINITE:
                    return self._plans.checked_plain
        return self._plans.plain

    def note_refused_batch(self) -> None:
        """Plain has raised an error for a step that was held back, so XLA has cost it little."""
        with self._lock:
            self._monitor.forgive()

    def end_job(self) -> None:
        """The job is over, so the state says where the choice stands, settled or not."""
        with self._working():
            self._has_ended, self._recording = True, None
            self._stopwatch.discard_lap()
            self._router.revoke()

    def last_rung(self) -> FlatCall:
        """Runs steps without the guard's XLA from now on, and goes on with their random streams."""
        with self._lock:
            if self._router.pinned in (None, PLAIN):
                return self._plans.plain
            self._router.stop_using_xla()
            pinned = self._plans.candidates[self._router.pinned]
            return unsupervised(self._plans.feeding(pinned.call()), self._plans.plain)

    def give_up(self, error: Exception) -> None:
        """A fault in the guard costs only speed."""
        with self._lock:
            self._fault = self._fault or fault_finding(error)
            self._router.stop_using_xla()
            self.state = SessionState(findings=(self._fault,), is_conclusive=True)

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        with self._lock, tf_internals.unobserved():
            try:
                yield
                self._publish()
            except Exception as error:
                let_through(error)
                self.give_up(error)

    # What to do next

    def _advance(self, call: Call) -> None:
        if (
            self._fault is not None
            or self._router.pinned == PLAIN
            or call.priority is Priority.NEVER
        ):
            return
        chooser, plans = self._chooser, self._plans
        is_needed_now = self._is_needed_now(call)
        self._slot.allow_waiting(self._patience(is_needed_now))
        if not self._collect():
            return
        if not chooser.has_started and not self._start(call, is_needed_now):
            return
        if self._can_run_plain:
            chooser.challenge(call.signature, call.outlook)
        tuner = chooser.tuner
        for choice in [tuner.champion, *[tuner.challenger] * chooser.is_challenged]:
            if choice.uses_xla and not self._slot.is_taken:
                self._make_ready(choice, call, is_needed_now and choice == tuner.champion)
        if plans.stock is not None:
            return
        if tuner.state is State.PREPARING and not self._slot.is_taken:
            self._start_race_if_ready(call)
        elif not chooser.is_challenged and self._router.steps_to_spot_check(call.signature) == 0:
            if plans.candidates[tuner.champion].has_gates:
                plans.candidates[tuner.champion].sample(True)
            else:
                self._verify(tuner.champion, call, (), Occasion.SPOT_CHECK)

    def _is_needed_now(self, call: Call) -> bool:
        """Whether this very step is to run in XLA, whatever that costs."""
        if self._chooser.rule is Rule.MOST_XLA or call.priority is Priority.URGENT:
            return True
        if self._usage.steps_with(call.signature) > 1:
            return False
        if self._chooser.rule is Rule.TIMED and (at_hand := self._at_hand(call)) is not None:
            return at_hand.uses_xla
        if call.priority is not Priority.FIRST:
            return False
        unguarded = self._step.unguarded
        is_wanted = unguarded is Unguarded.SWITCHED_OFF or self._chooser.rule is Rule.FIXED
        return self._needs_xla or (is_wanted and self._step.has_gradients)

    def _at_hand(self, call: Call) -> Choice | None:
        recall = self._plans.look_up()
        return recall.entry.choice_at_hand(call.signature) if recall else None

    def _announce_work(self, call: Call) -> None:
        self._announce((self._at_hand(call) or PLAIN).uses_xla)

    @property
    def _needs_xla(self) -> bool:
        return self._step.unguarded is Unguarded.XLA or self._trace.holds_compiled_code

    @property
    def _can_run_plain(self) -> bool:
        return all(each.can_run_plain for each in self._plans.candidates.values())

    def _patience(self, is_needed_now: bool) -> float | None:
        """How long a step waits for work. With None, the work runs on the step's own thread."""
        if is_needed_now or self._chooser.rule is not Rule.TIMED:
            return None
        return _PATIENCE * self._usage.step_seconds(in_xla=False) if self._recording else 0.0

    def _start(self, call: Call, is_needed_now: bool) -> bool:
        """Plans the step if it is time to. Returns whether the plans can be chosen from now."""
        chooser, plans = self._chooser, self._plans
        is_pinning = self._trace.has_pinned_streams
        entry = plans.recall.entry if plans.recall else memory.Entry()
        at_hand = entry.choice_at_hand(call.signature)
        if plans.planning is None and not (is_needed_now or is_pinning):
            if self._usage.steps == 1 and chooser.rule is Rule.TIMED and self._can_be_recorded:
                self._recording = Recording.start(call.signature, plans.with_streams(call.inputs))
            if entry.search is not None and entry.search.fastest == PLAIN:
                chooser.start(entry.search, PLAIN, is_recalled=True)
                return True
            if not chooser.is_time_to_start(
                call.signature, call.outlook, self._recording is not None
            ):
                self._recording = self._recording if self._usage.steps == 1 else None
                return False
        if not self._plan(call, in_foreground=is_pinning):
            return False
        assert plans.recall is not None and plans.new_search is not None
        known = plans.recall.entry.search
        search = known or plans.new_search
        search = dataclasses.replace(search, untried=()) if is_pinning else search
        if self._needs_xla and not can_be_replayed(self._trace.graph):
            # No trial can show that plain has a kernel for each op that would stay outside.
            search = dataclasses.replace(search, first_guess=MOST_XLA)
        champion = (at_hand or search.fastest) if is_needed_now else PLAIN
        chooser.start(search, champion, is_recalled=known is not None)
        if is_pinning:
            self._do(
                plans.building_work(self._router.choice_to_pin, self._needs_xla), in_foreground=True
            )
        elif champion == PLAIN:
            chooser.challenge(call.signature, call.outlook, is_paid_for=True)
        return True

    @property
    def _can_be_recorded(self) -> bool:
        """Unseeded draws are the one thing that a verification cannot repeat."""
        return self._options.verify and not self._trace.has_unseeded_streams

    def _plan(self, call: Call, in_foreground: bool = False) -> bool:
        if self._plans.planning is None:
            if not self._trace.has_pinned_streams:
                self._announce_work(call)
            self._do(self._plans.planning_work(), in_foreground=in_foreground)
        return self._plans.planning is not None

    def _make_ready(self, choice: Choice, call: Call, is_needed_now: bool) -> None:
        plans = self._plans
        if self._plan(call) and choice not in plans.candidates:
            self._do(plans.building_work(choice, self._needs_xla))
        candidate = plans.candidates.get(choice)
        if candidate is None or not candidate.lacks(call.signature):
            return
        shapes, signature = candidate.shapes, call.signature
        sightings, frequency = shapes.sight(signature, signature), self._usage.frequency(signature)
        if self._is_worth_it(call, sightings, len(shapes.ready), frequency, is_needed_now):
            if shapes.may_attempt(signature):
                self._verify(choice, call, ())
        elif candidate.may_vary(signature):
            self._verify(choice, call, (), depth=Depth.NOTE)

    def _is_worth_it(
        self,
        call: Call,
        sightings: int,
        approved: int,
        frequency: float,
        is_needed_now: bool = False,
    ) -> bool:
        """Whether to compile one more shape, which has come that often and will come that often."""
        if self._chooser.rule is Rule.MOST_XLA:
            return is_due_without_a_clock(sightings, approved)
        if is_needed_now or not self._can_run_plain:
            return True
        chooser = self._chooser
        if not approved and (chooser.is_challenged or chooser.tuner.champion.uses_xla):
            return chooser.earns_first_shape(call.signature, frequency, call.outlook)
        return chooser.earns(call.signature, frequency, call.outlook)

    def _try_new_shapes(self, choice: Choice, call: Call, kept: Sequence[Kept]) -> bool:
        """Returns whether any of them gets a trial."""
        candidate, due, to_note = self._plans.candidates[choice], [], []
        shapes, steps = candidate.shapes, self._usage.steps
        for each in kept:
            history = shapes.history.get(each.region, UNTRIED)
            key = each.region.serial, each.region.key(gather_kept(each.region, each.values))
            sightings = shapes.sight(key, call.signature)
            frequency = sightings * (sightings > 1) / max(steps - candidate.muted_steps, sightings)
            # A region whose sizes are known to vary has no one shape that stands for it.
            approved = len(history.approved) + (
                each.region.plan.colour.is_varying and self._options.mode == "auto"
            )
            if self._is_worth_it(call._replace(signature=()), sightings, approved, frequency):
                due += [each] * (not self._slot.is_taken and shapes.may_attempt(key))
            elif not history.is_variation_known and self._router.pinned is None:
                to_note.append(each)
        if due or to_note:
            self._verify(choice, call, due or to_note, depth=None if due else Depth.NOTE)
        elif self._options.mode == "auto" and not self._slot.is_taken:
            candidate.note_fruitless(steps)
            self._router.revoke()
        return bool(due)

    def _look_into(self, choice: Choice, call: Call, flag: int, kept: Sequence[Kept]) -> None:
        if self._monitor.is_worth_a_look(self._usage.steps, flag) and self._options.verify:
            # At once, so that the user hears of it even if this step is the last.
            self._slot.allow_waiting(None)
            self._collect()
            self._verify(choice, call, kept, Occasion.HELD_BACK)
        self._router.revoke()

    # Doing it

    def _verify(
        self,
        choice: Choice,
        call: Call,
        kept: Sequence[Kept],
        occasion: Occasion = Occasion.NEW_SHAPES,
        depth: Depth | None = None,
    ) -> None:
        plans = self._plans
        if self._slot.is_taken or choice not in plans.candidates:
            return
        assert plans.recall is not None
        candidate, recording, self._recording = plans.candidates[choice], self._recording, None
        request = Request(
            depth or (Depth.COMPARE if self._options.verify else Depth.COMPILE),
            self._options.max_shapes,
            candidate.shapes.history,
            self._trace.plain_step(self._router.has_run_plain),
            needs_xla=self._needs_xla,
            has_run_plain=bool(kept) or self._usage.steps_with(call.signature) > 1,
            can_replan=self._router.pinned is None,
            occasion=occasion,
            verified_code=plans.recall.entry.verified,
        )
        if recording is not None and recording.signature == call.signature and not kept:
            snapshot = recording.snapshot()
        else:
            snapshot = plans.snapshot(call, kept, outlasts_the_step=not self._slot.runs_at_once)
        if depth is None:
            self._announce_work(call)
        executable = candidate.executable

        def afterwards(seconds: float) -> None:
            if candidate.executable is not executable:
                self._monitor.forgive()
            if occasion is Occasion.SPOT_CHECK:
                self._monitor.spot_checks.record(
                    self._usage.steps, seconds, candidate.is_under_suspicion
                )
            elif depth is None:
                plain_seconds = candidate.plain_seconds - self._chooser.budget.set_up_seconds
                self._chooser.plain_seconds = plain_seconds
                self._monitor.spot_checks.expect(plain_seconds)

        work = plans.verifying_work(choice, snapshot, request)
        self._slot.start(work, afterwards, is_start_up=occasion is not Occasion.SPOT_CHECK)
        self._collect()

    def _do(self, work: Work, in_foreground: bool = False) -> None:
        self._slot.start(work, in_foreground=in_foreground)
        self._collect()

    def _collect(self) -> bool:
        """Takes in the work that is done. Returns whether the slot is free for more."""
        if (done := self._slot.collect()) is not None:
            self._router.revoke()
            self._stopwatch.discard_lap()
            if self._plans.stock is not None:
                self._router.pinned = PLAIN
            if done.is_start_up:
                self._chooser.charge(done.seconds, done.was_in_background)
        return not self._slot.is_taken

    # Races

    def _start_race_if_ready(self, call: Call) -> None:
        tuner = self._chooser.tuner
        candidate = self._plans.candidates.get(tuner.challenger)
        if self._router.is_raced(call.signature):
            self.merger.favour_plans_that_merge()
            self._chooser.start_race(call.signature)
            self._router.revoke()
        elif candidate and (candidate.is_useless or self._has_had_its_chances(candidate)):
            tuner.drop_challenger()
            self._end_race(call)

    def _has_had_its_chances(self, candidate: Candidate) -> bool:
        is_waiting = self._chooser.lacks_a_shape or bool(candidate.shapes.ready)
        return candidate.verifications >= _MOST_VERIFICATIONS and not is_waiting

    def _end_race(self, call: Call) -> None:
        tuner, plans = self._chooser.tuner, self._plans
        plans.keep_only(tuner.champion, self._router.pinned)
        self._router.revoke()
        if plans.recall is not None:
            plans.recall.update(lambda entry: dataclasses.replace(entry, search=tuner.search))
        self._chooser.challenge(call.signature, call.outlook)

    def _publish(self) -> None:
        if self._fault is None:
            state = state_of(self._chooser, self._plans, self._slot.is_taken, self._has_ended)
            state = dataclasses.replace(state, findings=state.findings + self.merger.findings)
            self.state = self.state if state == self.state else state


def _reason_for_fixed_rule(trace: Trace, target: Target) -> str:
    if target.deterministic:
        return "op determinism is on"
    has_collectives = any(map(op_types.is_collective, trace.scan.op_counts))
    is_cluster = "job:localhost" not in target.default_device
    return "all workers must round alike" if has_collectives and is_cluster else ""
