"""Runs the steps of one trace as the scheduler says, under one setting of device and determinism.

It maps the shapes of a call to an executor, tells the scheduler what happens, and has its work
done. A real step never launches XLA on shapes that have not been verified. One lock guards all
that, and a step whose lease still holds does not take it.
"""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from keras_xla_guard import _host as host
from keras_xla_guard._build.gates import Kept, Mark
from keras_xla_guard._compat import tf_internals
from keras_xla_guard._diagnose.target import Target, device_type
from keras_xla_guard._executors.interface import Executor, Steps
from keras_xla_guard._faults import let_through
from keras_xla_guard._graph import op_types
from keras_xla_guard._options import Options
from keras_xla_guard._report.findings import Finding, FindingError, fault_finding
from keras_xla_guard._rewrite.checks import NOT_FINITE
from keras_xla_guard._runtime import background, bystanders, room, user_errors
from keras_xla_guard._runtime.plans import Plans, Slow
from keras_xla_guard._runtime.step import Call, Step, Unguarded
from keras_xla_guard._runtime.stopwatch import Stopwatch, wait_for_gpus
from keras_xla_guard._runtime.summary import Summary
from keras_xla_guard._runtime.trace import Trace
from keras_xla_guard._schedule import policy, scheduler, standing
from keras_xla_guard._schedule.costs import CostModel
from keras_xla_guard._schedule.messages import (
    KeptShape,
    Order,
    Outcome,
    Priority,
    StepBegins,
    Task,
    Work,
)
from keras_xla_guard._schedule.orders import FOR_GOOD, order_for
from keras_xla_guard._schedule.policy import Strategy
from keras_xla_guard._schedule.state import State
from keras_xla_guard._schedule.variants import MOST_XLA, PLAIN, Shape, Variant
from keras_xla_guard._trial import copies
from keras_xla_guard._trial.history import UNTRIED, Signature

_MOST_LEASES = 256
# Memory is looked at again after the first steps, which show what one needs.
_STEPS_TO_SEE_THE_PEAK = 3
# What takes the result of some work in, and the seconds that the work took.
_Finished = tuple[Callable[[], Outcome], float]


@dataclasses.dataclass(slots=True, eq=False)
class Lease:
    """The executor that carries the scheduler's `order` out, for steps of one signature."""

    executor: Executor
    signature: Signature
    order: Order
    # How many more steps may take it before the scheduler wants to see one.
    steps_left: int
    # Whether the session wants to hear when a call has ended.
    is_watched: bool = False


class Session:
    def __init__(
        self,
        trace: Trace,
        target: Target,
        options: Options,
        step: Step,
        announce: Callable[[bool], None],
        may_pad: bool = False,
        hands_steps_back: bool = False,
    ) -> None:
        """`announce` tells the user that a compilation starts, or with True that it is reused.

        With `hands_steps_back`, a step whose check fails is left to the caller.
        """
        self._trace, self._target, self._step = trace, target, step
        self._hands_steps_back = hands_steps_back
        self._needs_xla = step.unguarded is Unguarded.XLA or trace.holds_compiled_code
        self.plans = Plans(trace, target, options, self._needs_xla, announce)
        if _has_collectives(trace):
            background.stand_back_for(trace)
        self._reason = _reason_to_count(trace, target)
        strategy = Strategy.COUNTED if self._reason else Strategy.TIMED
        self._state = State(
            strategy if options.mode == "auto" else Strategy.MOST_XLA,
            _cost_model(trace, target),
            script_uses_xla=self._needs_xla,
            checks_results=options.verify,
            has_one_plan=trace.has_pinned_streams,
            may_pad=may_pad and not (trace.has_pinned_streams or self.plans.updates_replicas),
        )
        devices = target.default_device, *target.variable_devices.values()
        uses_a_gpu = any(device_type(each) != "CPU" for each in devices)
        self.stopwatch = Stopwatch(wait_for_gpus if uses_a_gpu else None)
        self.leases: dict[Signature, Lease] = {}
        # The steps that the scheduler has not heard of yet.
        self._uncounted = collections.Counter[tuple[Variant, Signature]]()
        self.summary, self._lock = Summary(), threading.RLock()
        self._running: concurrent.futures.Future[_Finished] | None = None
        self._fault: Finding | None = None
        self._fits_beside_steps, self.queues_work = True, target.queues_work

    def run(self, lease: Lease, steps: Steps) -> int:
        """Makes the first step, and maybe more. Returns how many, or 0 if it is handed back."""
        order, is_watched, waited = lease.order, lease.is_watched, 0.0
        # The first step counts even if it raises.
        self._uncounted[order.single, lease.signature] += 1
        lease.steps_left -= 1
        if is_watched:
            waited = self._step.outlook().waited
            self.stopwatch.start(lease)
        made = self._attempt(lease.executor, steps)
        variant = order.merged if steps.were_merged and order.merged else order.single
        if made > 1 or steps.were_merged:
            self._uncounted[order.single, lease.signature] -= 1
            self._uncounted[variant, lease.signature] += made or 1
            lease.steps_left -= max(made - 1, 0)
        if not made:
            return self._fall_back(Call(lease.signature, steps.inputs), variant, steps)
        if steps.has_left_inputs:
            steps.were_typical = self._try_kept_inputs(Call(lease.signature, steps.inputs), variant)
        if is_watched and steps.were_typical:
            self._record(lease, variant, made, waited)
        return made

    def _attempt(self, executor: Executor, steps: Steps) -> int:
        try:
            return executor.run(steps)
        except tf.errors.OpError as error:
            steps.error = error
            if isinstance(error, tf.errors.CancelledError) and not steps.results:
                steps.error = self.plans.error_behind(error, steps.inputs)
                raise steps.error from None
            user_errors.note_error_of_plan(error, lambda: self._trace.graph)
            raise

    def _fall_back(self, call: Call, variant: Variant, steps: Steps) -> int:
        """Runs a step plain that XLA has held back."""
        cause, plain = steps.held_back, self.plans.plain
        if not isinstance(cause, Exception):
            with self._working():
                self.leases = {}
                self._collect()
                if not self._is_stopped:
                    self._do(scheduler.hold_back(self._state, variant, cause == NOT_FINITE), call)
                is_a_check = not (cause == NOT_FINITE or variant.is_merged)
                plain = self.plans.checked_plain if is_a_check else self.plans.plain
            if self._hands_steps_back:
                return 0
        try:
            self._attempt(plain, steps)
        except tf.errors.OpError:
            with self._working():
                self.leases = {}
                scheduler.forgive(self._state)
            raise
        if isinstance(cause, Exception):
            self.give_up(cause)  # Plain has run the step, so the error was ours.
        return 1

    def _record(self, lease: Lease, variant: Variant, steps: int, waited_before: float) -> None:
        """Takes note of a watched call, which has made that many steps."""
        seconds = self.stopwatch.stop(steps)
        lease.is_watched = seconds is None
        with self._working():
            if compiled := self.plans.compiled.get(variant.single):
                compiled.is_conclusive = True
            if seconds is None or not lease.order.is_timed or background.is_busy():
                return
            waited = 0.0
            # A lap of several calls holds the waits between them already.
            if self.stopwatch.steps_per_lap == 1:
                waited = self._step.outlook().waited / steps
                seconds -= waited - waited_before / steps
            scheduler.take_time(self._state, variant, lease.signature, seconds, waited)

    def _try_kept_inputs(self, call: Call, variant: Variant) -> bool:
        """Tries the regions that have kept their inputs. Returns whether the step was typical."""
        with self._working():
            state, variant = self._state, self._pinned_variant if self.plans.pinned else variant
            compiled = self.plans.compiled[variant]
            self._collect()
            held_back, sampled, new = compiled.take_kept_inputs()
            compiled.is_conclusive, work = True, None
            if self._is_stopped:
                return False
            self.leases = {}
            if held_back:
                is_not_finite = max(each.flag for each in held_back) == NOT_FINITE
                self._do(scheduler.hold_back(state, variant, is_not_finite), call, held_back)
            if sampled:
                self._do(scheduler.look_at_kept_inputs(state, variant, (), True), call, sampled)
            if new:
                shapes = [self._described(variant, *each) for each in new.items()]
                work = scheduler.look_at_kept_inputs(state, variant, shapes)
                self._do(work, call, [new[shape] for shape in work.kept] if work else ())
            return not (held_back or sampled or (work and work.task is Task.PREPARE))
        return False

    def _described(self, variant: Variant, shape: Shape, kept: Kept) -> KeptShape:
        history = self.plans.compiled[variant].history.get(kept.region, UNTRIED)
        # A region whose sizes are known to vary has no one shape that stands for it.
        varies = kept.region.plan.colour.is_varying and self._state.strategy != Strategy.MOST_XLA
        return KeptShape(shape, len(history.approved) + varies, not history.is_variation_known)

    def renew(self, call: Call) -> Lease:
        """Does or starts the work that is due before this step, and says how to run it."""
        with self._working():
            if not (self._is_stopped or self.plans.avoids_all_code(call)):
                self._begin_step(call)
                return self._issue(call.signature, order_for(self._state))
        return self._issue(call.signature, Order(PLAIN, None, FOR_GOOD))

    def end_job(self) -> None:
        """So that the report says where the choice stands, settled or not."""
        with self._working():
            self.leases, self._state.has_ended = {}, True

    def give_up(self, error: Exception) -> None:
        """A fault in the guard costs only speed."""
        with self._lock:
            self._fault, self.leases = self._fault or fault_finding(error), {}
            defect = error.finding if isinstance(error, FindingError) else self.summary.defect
            self.summary = Summary(findings=(self._fault,), is_conclusive=True, defect=defect)

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        state = self._state
        with self._lock, tf_internals.unobserved():
            search, saved = state.search, state.saved_seconds
            try:
                uncounted, self._uncounted = self._uncounted, collections.Counter()
                for (variant, signature), steps in list(uncounted.items()):
                    scheduler.count(state, variant, signature, steps)
                yield
                self._step.account.saved += state.saved_seconds - saved
                if state.search is not search and state.has_raced:
                    self.plans.recall.update(lambda entry: entry.with_search(state.search))
                if self._fault is None and (summary := self._summarized()) != self.summary:
                    self.summary = summary
            except Exception as error:
                let_through(error)
                self.give_up(error)

    @property
    def _is_stopped(self) -> bool:
        return self._fault is not None or self.plans.stock is not None

    def _begin_step(self, call: Call) -> None:
        state, plans = self._state, self.plans
        if state.start is None and plans.may_be_known:
            state.search = plans.recall.entry.search
        if state.total.steps <= _STEPS_TO_SEE_THE_PEAK:
            device, size = self._target.default_device, self._trace.variable_bytes
            self._fits_beside_steps = room.fits_beside_steps(device, size)
        plans.announce()
        self._collect()
        priority = Priority.NOW if self._is_due_at_once(call) else call.priority
        may_merge = state.strategy is Strategy.TIMED and not self.queues_work
        room_in_a_block = call.room_in_a_block(self._trace) if may_merge else 0
        while not self._is_stopped:
            may_overlap = self._fits_beside_steps and not background.is_standing_back()
            facts = priority, room_in_a_block, not background.is_busy(), may_overlap
            outlook = call.outlook._replace(why_single=call.outlook.why_single or plans.why_single)
            step = StepBegins(call.signature, time.perf_counter(), outlook, *facts)
            if (work := scheduler.begin_step(state, step)) is None:
                break
            self._do(work, call)
            if work.task is Task.PAD and plans.padded:
                break  # This step may now be another trace's.
        if state.has_one_plan and state.is_planned and not state.total.steps:
            compiled = plans.compile(self._pinned_variant)
            plans.pinned = compiled if compiled.executable.regions else None

    def _is_due_at_once(self, call: Call) -> bool:
        """Where the script has asked for XLA, or where steps are counted and may be many."""
        if not (call.is_first and call.priority is Priority.WHEN_EARNED):
            return False
        may_be_long = bool(self._reason) and policy.is_due_by_count(call.outlook.steps_planned)
        is_wanted = self._step.unguarded is Unguarded.SWITCHED_OFF or may_be_long
        return self._needs_xla or (is_wanted and self._step.has_gradients)

    @property
    def _pinned_variant(self) -> Variant:
        state = self._state
        return (
            MOST_XLA if state.strategy is Strategy.MOST_XLA else state.search.first_guess or PLAIN
        )

    def _do(self, work: Work | None, call: Call, kept: Sequence[Kept] = ()) -> None:
        if work is None:
            return
        work = scheduler.start(self._state, work)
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
                absorb, seconds = _timed(slow, tf_internals.device_scope())
                outcome = absorb()
        except BaseException:
            scheduler.interrupt(self._state)
            raise
        self._step.account.waited += seconds
        self.leases = {}
        scheduler.finish(self._state, outcome, seconds)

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
            running, self._running, self.leases = self._running, None, {}
            absorb, seconds = running.result()
            scheduler.finish(self._state, absorb(), seconds)

    def _issue(self, signature: Signature, order: Order) -> Lease:
        plans = self.plans
        if self._is_stopped:
            lease = Lease(plans.last_rung(), signature, order, order.steps)
        elif signature in plans.without_code:
            lease = Lease(plans.without_code[signature], signature, order, order.steps)
        else:
            compiled = plans.pinned or plans.compiled.get(order.single)
            if compiled is not None:
                mark = Mark.SAMPLED if order.keeps_samples else Mark.APPROVED
                is_paused = not order.single.uses_xla
                keeps_new_shapes = order.keeps_new_shapes and not is_paused
                compiled.set_gates(Mark.SUSPENDED if is_paused else mark, keeps_new_shapes)
            steps = max(order.steps, self.stopwatch.steps_per_lap * order.is_timed)
            is_watched = order.is_timed or bool(compiled and not compiled.is_conclusive)
            executor = plans.executor(compiled, order.merged)
            lease = Lease(executor, signature, order, steps, is_watched)
        kept = self.leases if len(self.leases) < _MOST_LEASES else {}
        self.leases = {**kept, signature: lease}
        return lease

    def _summarized(self) -> Summary:
        state, plans = self._state, self.plans
        leader = state.leader
        champion = plans.stock or plans.compiled.get(leader.single)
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


def _timed(slow: Slow, device_scope: str) -> _Finished:
    start = time.perf_counter()
    with tf.device(device_scope) if device_scope else contextlib.nullcontext():
        absorb = slow()
    return absorb, time.perf_counter() - start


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
