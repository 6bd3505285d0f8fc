"""One guarded function: its options, its traces and its log."""

from __future__ import annotations

import atexit
import dataclasses
import os
import threading
import weakref
from typing import Any, cast

import tensorflow as tf

from keras_xla_guard._build.merged import Block
from keras_xla_guard._compat import function_hooks, tf_internals
from keras_xla_guard._compat.function_hooks import Progress, Role, TracedFunction
from keras_xla_guard._compat.tf_internals import FlatCall
from keras_xla_guard._diagnose.situations import unsupported_situation
from keras_xla_guard._faults import contain
from keras_xla_guard._options import Options
from keras_xla_guard._report.findings import Finding, fault_finding
from keras_xla_guard._report.functions import FunctionReport, StepKind
from keras_xla_guard._report.report import Report, StrictModeError
from keras_xla_guard._report.time_spent import TimeSpent
from keras_xla_guard._runtime import reports, stock_xla, user_errors
from keras_xla_guard._runtime.dispatcher import Dispatcher, Setting, unsized_places
from keras_xla_guard._runtime.event_log import EventLog
from keras_xla_guard._runtime.merging_work import BATCHES_TO_VERIFY
from keras_xla_guard._runtime.padded_trace import PaddedTrace
from keras_xla_guard._runtime.pipeline import Pipeline
from keras_xla_guard._runtime.priorities import Priorities
from keras_xla_guard._runtime.routes import HeldBack, HeldBackCall, LeftInputs, Route, StepCall
from keras_xla_guard._runtime.session import Session
from keras_xla_guard._runtime.step import Call, Step, Unguarded, Upcoming
from keras_xla_guard._runtime.summary import Summary
from keras_xla_guard._runtime.trace import TooLargeError, Trace, current_target
from keras_xla_guard._schedule.events import BatchRefused, JobEnded, Outlook, Priority
from keras_xla_guard._trial.history import Signature

_alive: weakref.WeakSet[GuardedFunction] = weakref.WeakSet()


@dataclasses.dataclass(eq=False)
class _Traced:
    trace: Trace
    role: Role
    dispatcher: Dispatcher
    # How many steps the function had made before this trace's first.
    calls_before: int
    calls: int = 0
    sessions: dict[Setting, Session] = dataclasses.field(default_factory=dict)
    # The latest state of a session that has changed, and its report.
    state: Summary | None = None
    report: FunctionReport | None = None
    has_faulted: bool = False
    # Whether a pipeline has ended ahead of a step that failed.
    is_next_step_single: bool = False
    # Takes the steps whose lengths are padded.
    padded: _Traced | None = None


class GuardedFunction:
    def __init__(self, step: Step, options: Options, defects: set[Finding] | None = None) -> None:
        self.step, self._defects = step, set() if defects is None else defects
        self._lock = threading.RLock()
        self._calls = 0
        # What the latest trace took.
        self.tracing_seconds = 0.0
        # By the name of TensorFlow's function, which owns it, so that it dies with its weights.
        self._traced: weakref.WeakValueDictionary[str, _Traced] = weakref.WeakValueDictionary()
        self._left_to_tensorflow: set[str] = set()
        self._methods: weakref.WeakSet[GuardedFunction] = weakref.WeakSet()
        self.reset(options)
        _alive.add(self)

    def for_one_object(self) -> GuardedFunction:
        """The guard of this method as one object has it, with traces and shapes of its own."""
        method = GuardedFunction(self.step, self.options, self._defects)
        method._logs = self._logs
        self._methods.add(method)
        return method

    def reset(self, options: Options) -> None:
        """Plan afresh. The traces stay, and with them the places in their random streams."""
        with self._lock:
            self.options, self._priorities = options, Priorities(options, self.step, self._defects)
            self._logs = {
                r: EventLog(self.step.blank_report(r), options.verbose, self.step.start_new_line)
                for r in Role
            }
            self._notes: dict[Finding, None] = {}
            self._time_spent: TimeSpent | None = None
            # For when the traces have gone, as those inside another function do.
            self._last_reports: dict[Role, FunctionReport] = {}
            self._left_to_tensorflow.clear()
            # Once the guard has left the traces to stock XLA: what runs each, by its name.
            self._stock: dict[str, FlatCall] | None = None
            for traced in list(self._traced.values()):
                if not traced.trace.has_pinned_streams:
                    traced.sessions, traced.state, traced.report = {}, None, None
                    traced.dispatcher.swap({})
                    traced.padded = None
            for method in self._methods:
                method.reset(options)

    def leave(self, to_xla: bool) -> None:
        """The traces run unguarded from now on: plain, or else in stock XLA."""
        self.reset(dataclasses.replace(self.options, mode="off"))
        self._stock = {} if to_xla else None

    def run(
        self,
        function: TracedFunction,
        role: Role,
        inputs: list[tf.Tensor],
        progress: Progress,
        only_marked: bool = False,
    ) -> None:
        """Runs one eager call of `function`."""
        traced, is_off = self._traced.get(function.name), self.options.is_off
        if traced is None and not is_off:
            traced = self._meet(function, role, inputs, only_marked)
        if traced is None or is_off or traced.has_faulted:
            _take(self._unguarded(function, inputs), None, inputs, progress)
            return
        self._calls += 1
        traced, key, route = self._route(traced, inputs)
        route.steps_left -= 1
        route.single_steps += 1
        if is_watched := route.is_watched:
            traced.sessions[key[0]].stopwatch.start(route)
        try:
            signal = _take(route.call, traced.trace, inputs, progress)
        except tf.errors.CancelledError as cancelled:
            progress.error = traced.sessions[key[0]].plans.error_behind(cancelled, inputs)
            raise progress.error from None
        if signal is not None or is_watched:
            session, outlook = traced.sessions[key[0]], self._outlook(traced)
            call = Call(key[1], inputs, outlook)
            is_typical = signal is None or self._follow_up(
                traced, session, call, route, signal, progress
            )
            if is_typical and is_watched:
                session.record(route, route.order.single, 1, outlook.waited)
            self._publish(traced, session)

    def _route(
        self, traced: _Traced, inputs: list[tf.Tensor]
    ) -> tuple[_Traced, tuple[Setting, Signature], Route]:
        padded = traced.padded
        if padded is not None and padded.trace.takes(inputs):  # type: ignore[attr-defined]
            traced = padded
        traced.calls += 1
        key = traced.dispatcher.key(inputs)
        route = traced.dispatcher.table.get(key)
        if route is None or route.steps_left <= 0:
            route = self._new_route(traced, key, inputs, None)
            if traced.padded is not None and padded is None:
                traced.calls -= 1
                return self._route(traced, inputs)
        return traced, key, route

    def recover(self, function: TracedFunction, error: Exception) -> FlatCall:
        """After a fault in the guard, returns what runs `function` from now on."""
        with self._lock:
            self._left_to_tensorflow.add(function.name)
            if (traced := self._traced.get(function.name)) is not None:
                traced.has_faulted, traced.report = True, None
            last_rung = self._last_rung(function)
            self.note(fault_finding(error))
            return last_rung

    def _unguarded(self, function: TracedFunction, inputs: list[tf.Tensor]) -> FlatCall:
        if (stock := self._stock) is None:
            return self._last_rung(function)
        if function.name not in stock:
            stock[function.name] = stock_xla.call_of(function, inputs)
        return stock[function.name]

    def _last_rung(self, function: TracedFunction) -> FlatCall:
        traced = self._traced.get(function.name)
        if traced is None:
            return function.call
        if traced.sessions:
            return next(reversed(traced.sessions.values())).last_rung()
        return traced.trace.last_rung_so_far()

    def run_ahead(self, name: str, inputs: list[tf.Tensor], upcoming: Upcoming) -> None:
        """Makes the call of that function and some upcoming ones at once, or else makes none."""
        traced = self._traced.get(name)
        if traced is None or traced.has_faulted or self.options.is_off or not traced.sessions:
            return
        if any(session.queues_work for session in traced.sessions.values()):
            self._run_pipelined(traced, inputs, upcoming)
        elif self.options.mode == "auto":
            self._run_block(traced, inputs, upcoming)

    def _run_pipelined(self, whole: _Traced, first: list[tf.Tensor], upcoming: Upcoming) -> None:
        if whole.is_next_step_single:
            whole.is_next_step_single = False
            return
        count, steps = whole.trace.function.argument_count, Pipeline()
        batch, captured = cast("list[tf.Tensor] | None", first[:count]), first[count:]
        # The session and the route of steps that are being timed, which make a lap of their own.
        lap: tuple[_Traced, Session, Route] | None = None
        try:
            while batch is not None and not steps.is_full:
                traced, key, route = self._route(whole, batch + captured)
                session, plan = traced.sessions[key[0]], route.pipelined
                is_in_turn = not steps or (route is lap[2] if lap else not route.is_watched)
                # An infinite loss may have to stop the job, and might leave the flag up.
                if not (plan and is_in_turn) or (
                    upcoming.loss is not None and plan.policy.infinities
                ):
                    traced.calls -= 1
                    break
                if route.is_watched and not steps:
                    lap = traced, session, route
                    session.stopwatch.start(route)
                if not steps.launch(plan, session.plans.feeding, batch + captured, batch):
                    whole.is_next_step_single = bool(steps)
                    break
                self._calls += 1
                route.steps_left -= 1
                route.single_steps += 1
                if lap and (len(steps) >= session.stopwatch.steps_per_lap or not route.steps_left):
                    break
                # This comes ahead of the host's look, so that the wait for input overlaps too.
                batch = upcoming.arguments(len(steps))
        finally:
            upcoming.results.extend(steps.results())
        if 0 < len(upcoming.results) < len(steps):
            whole.is_next_step_single = True
        if lap and len(upcoming.results) == len(steps) > 0:
            traced, session, route = lap
            session.record(route, route.order.single, len(steps), 0.0)
            self._publish(traced, session)

    def _run_block(self, traced: _Traced, inputs: list[tf.Tensor], upcoming: Upcoming) -> None:
        key = traced.dispatcher.key(inputs)
        route = traced.dispatcher.table.get(key)
        if traced.padded is not None and (route is None or route.blocks is None):
            return
        if route is None or route.steps_left <= 0:
            route = self._new_route(traced, key, inputs, upcoming)
        if (blocks := route.blocks) is None or (variant := route.order.merged) is None:
            return
        steps = upcoming.count_alike(min(blocks.size, upcoming.steps))
        if steps < (BATCHES_TO_VERIFY if traced.trace.writes else blocks.size / 2):
            return
        session, is_watched = traced.sessions[key[0]], route.is_watched
        block = Block(upcoming.stack(steps, blocks.size), steps, upcoming.loss)
        captures = session.plans.arguments(inputs[len(block.batches) :])
        if is_watched:
            session.stopwatch.start((route, variant))
        try:
            blocks.run(block, captures, upcoming.results)
        except tf.errors.OpError as error:
            user_errors.note_error_of_plan(error, lambda: traced.trace.graph)
            raise
        made = len(upcoming.results)
        route.steps_left -= made
        route.merged_steps += made
        self._calls += made
        traced.calls += made
        if made and is_watched:
            session.record(route, variant, made, self.step.outlook().waited)
            self._publish(traced, session)
        elif not (made or route.order.single.uses_xla):
            # The step will run plain, where no flag would tell the scheduler of it.
            session.fallback(Call(key[1], inputs), variant, HeldBack(0))

    def advance_counters(self, concrete: Any) -> None:
        """Makes those updates of a step that need no batch, such as to its count and its seeds."""
        traced = self._traced.get(function_hooks.name_of(concrete))
        if traced is not None:
            traced.trace.advance_counters(concrete.captured_inputs)

    def end_job(self) -> None:
        """Says where the choice of a plan stands, if that has not been said."""
        for traced in sorted(list(self._traced.values()), key=lambda each: -each.calls):
            try:
                for session in () if traced.has_faulted else traced.sessions.values():
                    session.tell(JobEnded())
                    self._publish(traced, session)
            except Exception as error:
                contain(error, self.note)

    def note_time(self, spent: TimeSpent) -> None:
        self._time_spent = spent
        self._logs[Role.WHOLE].close(spent)

    def _meet(
        self, function: TracedFunction, role: Role, inputs: list[tf.Tensor], only_marked: bool
    ) -> _Traced | None:
        with self._lock:
            if function.name in self._traced or function.name in self._left_to_tensorflow:
                return self._traced.get(function.name)
            if reason := unsupported_situation(traced=function.graph):
                self._left_to_tensorflow.add(function.name)
                self.note(Finding("not-applicable", detail=reason))
                return None
            try:
                trace = Trace(
                    function,
                    only_marked,
                    is_as_written=self.step.unguarded is Unguarded.EAGER,
                )
            except TooLargeError as error:
                self._left_to_tensorflow.add(function.name)
                self.note(Finding("too-large", detail=str(error)))
                return None
            trace.tracing_seconds, self.tracing_seconds = self.tracing_seconds, 0.0
            traced = _Traced(trace, role, Dispatcher(function, inputs), self._calls)
            function.attachments.append(traced)
            self._traced[function.name] = traced
            is_users = self.step.kind is StepKind.FUNCTION and role is not Role.BACKWARD
            if is_users and self._priorities.keeps_retracing(trace):
                detail = "Its shapes keep changing. With reduce_retracing=True they share a trace."
                self.note(Finding("traced-for-each-shape", detail=detail))
            return traced

    def _new_route(
        self,
        traced: _Traced,
        key: tuple[Setting, Signature],
        inputs: list[tf.Tensor],
        upcoming: Upcoming | None,
    ) -> Route:
        session, is_first = (
            self._session(traced, key[0], inputs),
            self._priorities.is_first(traced.role),
        )
        priority = self._priority(traced, key[0], inputs)
        route = session.route(
            Call(key[1], inputs, self._outlook(traced), priority, is_first, upcoming)
        )
        self._publish(traced, session)
        if (padded := session.plans.padded) is not None and traced.padded is None:
            dispatcher = Dispatcher(padded.function, inputs, padded.bucket_of)
            traced.padded = _Traced(padded, traced.role, dispatcher, self._calls - 1)
            self._traced[f"{padded.function.name}, padded"] = traced.padded
        return route

    def _follow_up(
        self,
        traced: _Traced,
        session: Session,
        call: Call,
        route: Route,
        signal: HeldBack | LeftInputs,
        progress: Progress,
    ) -> bool:
        """Returns whether the step was typical enough for its time to count."""
        if isinstance(signal, LeftInputs):
            return session.try_kept_inputs(call, route)
        plain = session.fallback(call, route.order.single, signal)
        is_unasked = self.step.unguarded is Unguarded.EAGER and not self.options.trace_calls
        if is_unasked and traced.role is not Role.BACKWARD and isinstance(signal.cause, int):
            self._publish(traced, session)
            progress.error = HeldBackCall()
            raise progress.error
        try:
            _take(plain, traced.trace, call.inputs, progress)
        except tf.errors.OpError:
            session.tell(BatchRefused())
            raise
        if isinstance(signal.cause, Exception):
            session.give_up(signal.cause)  # Plain has run the step, so the error was ours.
        return False

    def _session(self, traced: _Traced, setting: Setting, inputs: list[tf.Tensor]) -> Session:
        with self._lock:
            if setting not in traced.sessions:
                announce = self._logs[traced.role].announce
                with tf_internals.unobserved():
                    target = current_target(inputs)
                    is_exact = not (isinstance(traced.trace, PaddedTrace) or traced.padded)
                    may_pad = (
                        is_exact
                        and traced.role is Role.WHOLE
                        and bool(unsized_places(traced.trace.function))
                    )
                    session = Session(
                        traced.trace, target, self.options, self.step, announce, may_pad
                    )
                traced.sessions = {**traced.sessions, setting: session}
            return traced.sessions[setting]

    def _priority(self, traced: _Traced, setting: Setting, inputs: list[tf.Tensor]) -> Priority:
        if setting.has_a_variable_twice:
            self.note(Finding("variable-passed-twice"))
            return Priority.NEVER
        with self._lock:
            priority, finding = self._priorities.of(traced.trace, traced.role, inputs)
            if finding is not None:
                self.note(finding)
            return priority

    def _outlook(self, traced: _Traced) -> Outlook:
        """For this trace's share of the calls: a short last batch has a trace of its own."""
        outlook = self.step.outlook()
        share = traced.calls / max(self._calls - traced.calls_before, traced.calls)
        # One call of a later trace says nothing of how often it will come.
        if traced.calls_before and traced.calls <= 1:
            return Outlook(outlook.job)
        sure, planned = outlook.steps_sure * share, outlook.steps_planned * share
        return outlook._replace(steps_sure=sure, steps_planned=planned)

    def _publish(self, traced: _Traced, session: Session) -> None:
        """Logs what is new, and lets later steps take the session's routes."""
        with self._lock:
            state = session.summary
            if state is not traced.state:
                blank = self.step.blank_report(traced.role)
                traced.report = reports.report_of(blank, state, self.options)
                self._last_reports[traced.role] = reports.without_evidence(traced.report)
                self._priorities.update(traced.trace, state)
                self._enforce_strictness()
                if state.is_conclusive:
                    self._log(traced.role, traced.report, state)
                traced.state = state
            routes = {setting: each.routes for setting, each in traced.sessions.items()}
            traced.dispatcher.swap(routes)

    def _log(self, role: Role, report: FunctionReport, state: Summary) -> None:
        self._logs[role].update(report)
        if report.stages and self.options.outside:
            states = [each.state for each in self._traced.values() if each and each.state]
            matched = state.matched_outside.union(*(each.matched_outside for each in states))
            for finding in reports.unmatched_outside(self.options, self.step, matched):
                self.note(finding)

    def note(self, finding: Finding) -> None:
        """Records something that concerns the function, and no one trace."""
        with self._lock:
            self._notes[finding] = None
            self._enforce_strictness()
            blank = self.step.blank_report()
            self._logs[Role.WHOLE].update(dataclasses.replace(blank, findings=(finding,)))

    def _enforce_strictness(self) -> None:
        if self.options.mode == "strict" and not (report := Report(self.reports())).is_strict:
            raise StrictModeError(report)

    def reports(self) -> tuple[FunctionReport, ...]:
        with self._lock:
            methods = list(self._methods)
            live = [traced for each in (self, *methods) for traced in each._traced.values()]
            traces = sorted(live, key=lambda each: each.calls)
            by_role = {r: [t.report for t in traces if t.role is r and t.report] for r in Role}
            if not traces:
                by_role = {role: [report] for role, report in self._last_reports.items()}
            notes = tuple(note for each in (self, *methods) for note in each._notes)
            notes += tuple(self._defects if traces else ())
        merged = {role: reports.merged(each) for role, each in by_role.items() if each}
        if notes:
            own = merged.get(Role.WHOLE, self.step.blank_report())
            findings = reports.distinct((*own.findings, *notes))
            merged[Role.WHOLE] = dataclasses.replace(own, findings=findings)
        if self._time_spent and Role.WHOLE in merged:
            merged[Role.WHOLE] = dataclasses.replace(merged[Role.WHOLE], time=self._time_spent)
        return tuple(merged.values())


def _take(
    call: StepCall, trace: Trace | None, inputs: list[tf.Tensor], progress: Progress
) -> HeldBack | LeftInputs | None:
    """Runs the step. Nothing that could fail comes between that and the note in `progress`."""
    try:
        result = call(inputs)
    except tf.errors.OpError as error:
        progress.error = error
        if trace is not None and call is trace.function.call:
            user_errors.note_error_of_plain_step(error, lambda: trace.graph)
        elif trace is not None:
            user_errors.note_error_of_plan(error, lambda: trace.graph)
        raise
    if isinstance(result, list):
        progress.outputs = result
        return None
    if isinstance(result, LeftInputs):
        progress.outputs = result.outputs
    return result


@atexit.register
def _end_every_job(process: int = os.getpid()) -> None:
    """A hand-written loop has no other end that the guard could see."""
    for function in list(_alive) if os.getpid() == process else ():
        if function.options.mode == "auto":
            function.end_job()
