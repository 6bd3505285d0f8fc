"""Runs the steps of one trace as the scheduler says, under one setting of device and determinism.

It turns what happens into events, has the scheduler's work done, and hands out routes. A real step
never launches XLA on shapes that have not been verified. One lock guards all that.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from keras_xla_guard import _host as host
from keras_xla_guard._build.gates import Kept, Mark
from keras_xla_guard._compat import tf_internals
from keras_xla_guard._compat.tf_internals import FlatCall
from keras_xla_guard._diagnose.target import Target, device_type
from keras_xla_guard._faults import let_through
from keras_xla_guard._graph import op_types
from keras_xla_guard._options import Options
from keras_xla_guard._report.findings import Finding, FindingError, fault_finding
from keras_xla_guard._rewrite.checks import NOT_FINITE
from keras_xla_guard._runtime import background, bystanders, pipeline, room
from keras_xla_guard._runtime.plans import Plans, Slow
from keras_xla_guard._runtime.routes import HeldBack, Route, unsupervised
from keras_xla_guard._runtime.step import Call, Step, Unguarded
from keras_xla_guard._runtime.stopwatch import Stopwatch, wait_for_gpus
from keras_xla_guard._runtime.summary import Summary
from keras_xla_guard._runtime.trace import Trace
from keras_xla_guard._schedule import events, routes, standing
from keras_xla_guard._schedule.costs import CostModel
from keras_xla_guard._schedule.events import Priority, Task, Work
from keras_xla_guard._schedule.ledger import LEDGER
from keras_xla_guard._schedule.scheduler import advance
from keras_xla_guard._schedule.state import State, Strategy
from keras_xla_guard._schedule.variants import MOST_XLA, PLAIN, Shape, Variant
from keras_xla_guard._trial import copies
from keras_xla_guard._trial.history import UNTRIED, History, Signature

_MOST_ROUTES = 256
# Memory is looked at again after the first steps, which show what one needs.
_STEPS_TO_SEE_THE_PEAK = 3


class Session:
    def __init__(
        self,
        trace: Trace,
        target: Target,
        options: Options,
        step: Step,
        announce: Callable[[bool], None],
        may_pad: bool = False,
    ) -> None:
        """`announce` tells the user that a compilation starts, or with True that it is reused."""
        self._trace, self._target, self._step = trace, target, step
        self._needs_xla = step.unguarded is Unguarded.XLA or trace.holds_compiled_code
        self.plans = Plans(trace, target, options, self._needs_xla, announce)
        if _has_collectives(trace):
            background.stand_back_for(trace)
        self._reason = _reason_to_count(trace, target)
        strategy = Strategy.COUNTED if self._reason else Strategy.TIMED
        self._state = State(
            strategy if options.mode == "auto" else Strategy.MOST_XLA,
            _cost_model(trace, target),
            LEDGER,
            trace.architecture,
            script_uses_xla=self._needs_xla,
            checks_results=options.verify,
            has_one_plan=trace.has_pinned_streams,
            may_pad=may_pad and not (trace.has_pinned_streams or self.plans.updates_replicas),
        )
        devices = target.default_device, *target.variable_devices.values()
        uses_a_gpu = any(device_type(each) != "CPU" for each in devices)
        self.stopwatch = Stopwatch(wait_for_gpus if uses_a_gpu else None)
        self.routes: dict[Signature, Route] = {}
        self.summary, self._lock = Summary(), threading.RLock()
        self._running: concurrent.futures.Future[Callable[[], events.Event]] | None = None
        self._fault: Finding | None = None
        self._fits_beside_steps, self.queues_work = True, target.queues_work

    def route(self, call: Call) -> Route:
        """Does or starts the work that is due before this step, and says how to run it."""
        with self._working():
            if not (self._is_stopped or self.plans.avoids_all_code(call)):
                self._begin_step(call)
                return self._issue(call.signature, routes.route(self._state))
        return self._issue(call.signature, events.Route(PLAIN, None, routes.FOR_GOOD))

    def record(self, route: Route, variant: Variant, steps: int, waited: float) -> None:
        """Takes note of a call on a timed route, which has made that many steps."""
        seconds = self.stopwatch.stop(steps)
        route.is_watched = seconds is None
        with self._working():
            if candidate := self.plans.candidates.get(variant.single):
                candidate.is_conclusive = True
            if seconds is not None and route.order.is_timed and not background.is_busy():
                # A lap of several calls holds the waits between them already.
                waited = waited / steps if self.stopwatch.steps_per_lap == 1 else 0.0
                self._advance(events.StepTimed(variant, route.signature, seconds, waited))

    def try_kept_inputs(self, call: Call, route: Route) -> bool:
        """Tries the regions that have kept their inputs. Returns whether the step was typical."""
        with self._working():
            variant = self._pinned_variant if self.plans.pinned else route.order.single
            candidate = self.plans.candidates[variant]
            self._collect()
            held_back, sampled, new = candidate.take_kept_inputs()
            candidate.is_conclusive, work = True, None
            if self._is_stopped:
                return False
            self._revoke()
            if held_back:
                is_not_finite = max(each.flag for each in held_back) == NOT_FINITE
                self._do(self._advance(events.HeldBack(variant, is_not_finite)), call, held_back)
            if sampled:
                self._do(self._advance(events.InputsKept(variant, (), True)), call, sampled)
            if new:
                shapes = tuple(self._described(candidate.history, *each) for each in new.items())
                work = self._advance(events.InputsKept(variant, shapes))
                self._do(work, call, [new[shape] for shape in work.kept] if work else ())
            return not (held_back or sampled or (work and work.task is Task.PREPARE))
        return False

    def _described(self, histories: History, shape: Shape, kept: Kept) -> events.KeptShape:
        history = histories.get(kept.region, UNTRIED)
        # A region whose sizes are known to vary has no one shape that stands for it.
        varies = kept.region.plan.colour.is_varying and self._state.strategy != Strategy.MOST_XLA
        compiled = len(history.approved) + varies
        return events.KeptShape(shape, compiled, not history.is_variation_known)

    def fallback(self, call: Call, variant: Variant, held_back: HeldBack) -> FlatCall:
        """What runs a step that XLA has held back."""
        if isinstance(held_back.cause, int):
            with self._working():
                self._revoke()
                self._collect()
                is_not_finite = held_back.cause == NOT_FINITE
                if not self._is_stopped:
                    self._do(self._advance(events.HeldBack(variant, is_not_finite)), call)
                if not (is_not_finite or variant.is_merged):
                    return self.plans.checked_plain
        return self.plans.plain

    def tell(self, event: events.BatchRefused | events.JobEnded) -> None:
        with self._working():
            self._revoke()
            self._advance(event)

    def last_rung(self) -> FlatCall:
        """Runs steps without the guard's XLA from now on, and goes on with their random streams."""
        plans = self.plans
        if plans.pinned is None or plans.stock is not None:
            return plans.plain
        plans.pinned.set_gates(Mark.SUSPENDED, keeps_new_shapes=False)
        return unsupervised(plans.feeding(plans.pinned.call()), plans.plain)

    def give_up(self, error: Exception) -> None:
        """A fault in the guard costs only speed."""
        with self._lock:
            self._fault = self._fault or fault_finding(error)
            for route in self.routes.values():
                route.steps_left = 0
            defect = error.finding if isinstance(error, FindingError) else self.summary.defect
            self.summary = Summary(findings=(self._fault,), is_conclusive=True, defect=defect)

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        with self._lock, tf_internals.unobserved():
            try:
                self._count_steps()
                yield
                if self._fault is None and (summary := self._summarized()) != self.summary:
                    self.summary = summary
            except Exception as error:
                let_through(error)
                self.give_up(error)

    @property
    def _is_stopped(self) -> bool:
        return self._fault is not None or self.plans.stock is not None

    def _advance(self, event: events.Event) -> Work | None:
        state, before = self._state, self._state.search
        work = advance(state, event)
        if state.search is not before and state.has_raced:
            self.plans.recall.update(lambda entry: entry.with_search(state.search))
        return work

    def _begin_step(self, call: Call) -> None:
        state, plans = self._state, self.plans
        if state.start is None and plans.may_be_known:
            self._advance(events.Recalled(plans.recall.entry.search))
        if state.total.steps <= _STEPS_TO_SEE_THE_PEAK:
            device, size = self._target.default_device, self._trace.variable_bytes
            self._fits_beside_steps = room.fits_beside_steps(device, size)
        plans.announce()
        self._collect()
        priority = call.priority
        if call.is_first and priority is Priority.WHEN_EARNED:
            is_wanted = self._step.unguarded is Unguarded.SWITCHED_OFF or bool(self._reason)
            is_due = self._needs_xla or (is_wanted and self._step.has_gradients)
            priority = Priority.NOW if is_due else priority
        room_in_a_block = call.room_in_a_block(self._trace)
        while not self._is_stopped:
            may_overlap = self._fits_beside_steps and not background.is_standing_back()
            facts = priority, room_in_a_block, not background.is_busy(), may_overlap
            outlook = call.outlook._replace(why_single=call.outlook.why_single or plans.why_single)
            step = events.StepBegins(call.signature, time.perf_counter(), outlook, *facts)
            if (work := self._advance(step)) is None:
                break
            self._do(work, call)
            if work.task is Task.PAD and plans.padded:
                break  # This step may now be another trace's.
        if state.has_one_plan and state.is_planned and not state.total.steps:
            candidate = plans.candidate(self._pinned_variant)
            plans.pinned = candidate if candidate.executable.regions else None

    @property
    def _pinned_variant(self) -> Variant:
        state = self._state
        return (
            MOST_XLA if state.strategy is Strategy.MOST_XLA else state.search.first_guess or PLAIN
        )

    def _do(self, work: Work | None, call: Call, kept: Sequence[Kept] = ()) -> None:
        if work is None:
            return
        try:
            if background.is_standing_back() and self.queues_work:
                # The collectives of an earlier step may still be running.
                wait_for_gpus()
            slow = self.plans.slow_part(work, call, kept, self._state)
            if work.is_beside_steps:
                scope = tf_internals.device_scope()
                self._running = background.submit(functools.partial(_timed, slow, scope))
                return
            with copies.borrowing(self._may_borrow(work)):
                event = _timed(slow, tf_internals.device_scope())()
        except BaseException:
            self._advance(events.Interrupted())
            raise
        self._revoke()
        self._advance(event)

    def _may_borrow(self, work: Work) -> bool:
        """Where memory is short, a trial that has the variables to itself needs no copies."""
        if self._fits_beside_steps or work.task in (Task.PLAN, Task.PAD):
            return False
        if self._target.is_in_a_cluster or not room.host_can_save(self._trace.variable_bytes):
            return False
        return not bystanders.may_touch_variables()

    def _collect(self) -> None:
        """Takes in the worker thread's result, if it is there, and raises what that has raised."""
        if self._running is not None and self._running.done():
            running, self._running = self._running, None
            self._revoke()
            self._advance(running.result()())

    def _issue(self, signature: Signature, order: events.Route) -> Route:
        plans = self.plans
        candidate = plans.pinned or plans.candidates.get(order.single)
        if self._is_stopped:
            route = Route(self.last_rung(), signature, order, order.steps)
        elif signature in plans.without_code:
            route = Route(plans.without_code[signature], signature, order, order.steps)
        else:
            if candidate is not None:
                mark = Mark.SAMPLED if order.keeps_samples else Mark.APPROVED
                is_paused = not order.single.uses_xla
                keeps_new_shapes = order.keeps_new_shapes and not is_paused
                candidate.set_gates(Mark.SUSPENDED if is_paused else mark, keeps_new_shapes)
            call = plans.feeding(candidate.call()) if candidate else plans.plain
            steps = max(order.steps, self.stopwatch.steps_per_lap * order.is_timed)
            blocks = plans.blocks[order.merged] if order.merged else None
            is_watched = order.is_timed or bool(candidate and not candidate.is_conclusive)
            route = Route(call, signature, order, steps, blocks, is_watched)
            if candidate and pipeline.can_take(candidate.executable):
                route.pipelined = candidate.executable
        plans.has_run_plain |= route.call is plans.plain
        kept = self.routes if len(self.routes) < _MOST_ROUTES else {}
        self.routes = {**kept, signature: route}
        return route

    def _count_steps(self) -> None:
        for route in self.routes.values():
            for variant, steps in route.take_counts():
                self._advance(events.StepsRan(variant, route.signature, steps))

    def _revoke(self) -> None:
        """The state has changed, so each shape's next step gets a new route."""
        for route in self.routes.values():
            route.steps_left = 0

    def _summarized(self) -> Summary:
        state, plans = self._state, self.plans
        leader = state.leader
        champion = plans.stock or plans.candidates.get(leader.single)
        history = champion and (champion.history if plans.stock else plans.history_of(leader))
        is_open = standing.is_open(state) or (champion and not champion.is_conclusive)
        return Summary(
            champion.executable if champion else None,
            history or {},
            None if plans.stock else standing.choice(state, self._reason),
            (
                *(champion.findings if champion else ()),
                *plans.faults,
                *plans.padding(leader),
                *(plans.recall.findings if "recall" in vars(plans) else ()),
                *standing.merging(state),
            ),
            standing.timings(state),
            state.start_up_seconds,
            plans.planning.matched_outside if plans.planning else frozenset(),
            state.has_ended or plans.stock is not None or not is_open,
            state.plain_can_run and plans.stock is None,
        )


def _timed(slow: Slow, device_scope: str) -> Callable[[], events.Event]:
    start = time.perf_counter()
    with tf.device(device_scope) if device_scope else contextlib.nullcontext():
        absorb = slow()
    seconds = time.perf_counter() - start
    return lambda: absorb()._replace(seconds=seconds)


def _cost_model(trace: Trace, target: Target) -> CostModel:
    ops = trace.scan.op_counts
    return CostModel(
        sum(ops.values()),
        len(trace.function.graph.inputs),
        trace.tracing_seconds,
        trace.writes,
        has_loops=any(op.endswith("While") for op in ops),
        has_convolutions=any(op.startswith(("Conv2D", "Conv3D")) for op in ops),
        is_on_a_cpu=not target.queues_work,
        cores=host.cores(),
    )


def _reason_to_count(trace: Trace, target: Target) -> str:
    """Why no clock may choose the plan, or else ""."""
    if target.deterministic:
        return "op determinism is on"
    if _has_collectives(trace) and target.is_in_a_cluster:
        return "all workers must round alike"
    return ""


def _has_collectives(trace: Trace) -> bool:
    return any(map(op_types.is_collective, trace.scan.op_counts))
