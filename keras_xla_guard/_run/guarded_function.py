"""One guarded function: its options, its traces and its log."""

from __future__ import annotations

import atexit
import dataclasses
import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_xla_guard._choose.budget import Outlook
from keras_xla_guard._choose.choice import PLAIN
from keras_xla_guard._compat import tf_internals
from keras_xla_guard._compat.function_hooks import Role, TracedFunction
from keras_xla_guard._diagnose.situations import unsupported_situation
from keras_xla_guard._options import Options
from keras_xla_guard._report.findings import Finding, fault_finding
from keras_xla_guard._report.functions import FunctionReport
from keras_xla_guard._report.report import Report, StrictModeError
from keras_xla_guard._run import reports, user_errors
from keras_xla_guard._run.dispatcher import Dispatcher, Setting
from keras_xla_guard._run.event_log import EventLog
from keras_xla_guard._run.merger import Upcoming
from keras_xla_guard._run.priorities import Priorities
from keras_xla_guard._run.routes import HeldBack, LeftInputs, Route
from keras_xla_guard._run.session import Session
from keras_xla_guard._run.state import SessionState
from keras_xla_guard._run.step import Call, Priority, Step
from keras_xla_guard._run.trace import TooLargeError, Trace, current_target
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
    state: SessionState | None = None
    report: FunctionReport | None = None


class GuardedFunction:
    def __init__(self, step: Step, options: Options, defects: set[Finding] | None = None) -> None:
        self.step, self._defects = step, set() if defects is None else defects
        self._lock = threading.RLock()
        self._calls = 0
        # By the name of TensorFlow's function. None for one that is left to TensorFlow.
        self._traced: dict[str, _Traced | None] = {}
        self.reset(options)
        _alive.add(self)

    def reset(self, options: Options) -> None:
        """Plan afresh. The traces stay, and with them the places in their random streams."""
        with self._lock:
            self.options, self._priorities = options, Priorities(options, self.step, self._defects)
            self._logs = {r: EventLog(self.step.blank_report(r), options.verbose) for r in Role}
            self._notes: dict[Finding, None] = {}
            self._traced = {name: traced for name, traced in self._traced.items() if traced}
            for traced in filter(None, self._traced.values()):
                traced.sessions, traced.state, traced.report = {}, None, None
                traced.dispatcher.swap({})

    def run(
        self,
        function: TracedFunction,
        role: Role,
        inputs: list[tf.Tensor],
        only_marked: bool = False,
    ) -> list[tf.Tensor]:
        """Runs one eager call of `function`."""
        if self.options.is_off:
            return function.call(inputs)
        traced = self._traced.get(function.name) or self._meet(function, role, inputs, only_marked)
        if traced is None:
            return function.call(inputs)
        self._calls += 1
        traced.calls += 1
        setting, signature = key = traced.dispatcher.key(inputs)
        route = traced.dispatcher.table.get(key)
        if route is None or route.steps_left <= 0:
            return self._run_supervised(traced, setting, signature, inputs)
        route.steps_left -= 1
        result = _take(route, traced.trace, inputs)
        if type(result) is list:
            return result
        call = Call(signature, inputs, self._outlook(traced))
        return self._follow_up(traced, traced.sessions[setting], call, route, result)

    def run_ahead(
        self, name: str, inputs: list[tf.Tensor], upcoming: Upcoming
    ) -> Sequence[list[tf.Tensor]]:
        """Makes the call of that function and some upcoming ones at once, or else makes none."""
        traced = self._traced.get(name)
        if traced is None or self.options.mode != "auto":
            return ()
        setting, signature = key = traced.dispatcher.key(inputs)
        route, session = traced.dispatcher.table.get(key), traced.sessions.get(setting)
        if session is not None and session.merger.wants_a_forecast():
            session.forecast_merging(Call(signature, inputs, self._outlook(traced)), upcoming)
        if session is None or route is None or route.steps_left <= 0:
            return ()
        if session.merger.wants_a_look(route):
            session.look_at_merging(Call(signature, inputs, self._outlook(traced)), route, upcoming)
            self._publish(traced, session)
        results = session.merger.run(route, inputs, upcoming)
        route.steps_left -= len(results)
        self._calls += len(results)
        traced.calls += len(results)
        return results

    def end_job(self) -> None:
        """Says where the choice of a plan stands, if that has not been said."""
        for traced in sorted(
            filter(None, list(self._traced.values())), key=lambda each: -each.calls
        ):
            for session in traced.sessions.values():
                session.end_job()
                self._publish(traced, session)

    def _meet(
        self, function: TracedFunction, role: Role, inputs: list[tf.Tensor], only_marked: bool
    ) -> _Traced | None:
        with self._lock:
            if function.name not in self._traced:
                traced, finding = None, None
                try:
                    if reason := unsupported_situation(traced=function.graph):
                        finding = Finding("not-applicable", detail=reason)
                    else:
                        trace = Trace(function, only_marked)
                        traced = _Traced(trace, role, Dispatcher(function, inputs), self._calls)
                except TooLargeError as error:
                    finding = Finding("too-large", detail=str(error))
                except Exception as error:
                    finding = fault_finding(error)
                if finding is not None:
                    self.note(finding)
                self._traced[function.name] = traced
            return self._traced[function.name]

    def _run_supervised(
        self, traced: _Traced, setting: Setting, signature: Signature, inputs: list[tf.Tensor]
    ) -> list[tf.Tensor]:
        session = self._session(traced, setting, inputs)
        if session is None:
            return traced.trace.function.call(inputs)
        call = Call(
            signature, inputs, self._outlook(traced), self._priority(traced, setting, inputs)
        )
        route = session.route(call)
        self._publish(traced, session)
        session.start_step(route)
        result = _take(route, traced.trace, inputs)
        if type(result) is not list:
            return self._follow_up(traced, session, call, route, result, is_supervised=True)
        session.record(call, route, result)
        self._publish(traced, session)
        return result

    def _follow_up(
        self,
        traced: _Traced,
        session: Session,
        call: Call,
        route: Route,
        signal: HeldBack | LeftInputs,
        is_supervised: bool = False,
    ) -> list[tf.Tensor]:
        if isinstance(signal, LeftInputs):
            outputs = signal.outputs
            if session.try_kept_inputs(call, route.choice) and is_supervised:
                session.record(call, route, outputs)
        else:
            plain = Route(session.fallback(call, route.choice, signal), PLAIN)
            try:
                outputs = _take(plain, traced.trace, call.inputs)
            except tf.errors.OpError:
                session.note_refused_batch()
                raise
            if isinstance(signal.cause, Exception):
                session.give_up(signal.cause)  # Plain has run the step, so the error was ours.
        self._publish(traced, session)
        return outputs

    def _session(
        self, traced: _Traced, setting: Setting, inputs: list[tf.Tensor]
    ) -> Session | None:
        with self._lock:
            if setting not in traced.sessions:
                announce = self._logs[traced.role].announce
                try:
                    with tf_internals.unobserved():
                        target = current_target(inputs)
                        session = Session(traced.trace, target, self.options, self.step, announce)
                except Exception as error:
                    self.note(fault_finding(error))
                    self._traced[traced.trace.function.name] = None
                    return None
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
        outlook = self.step.outlook() if self.options.mode == "auto" else Outlook()
        share = traced.calls / max(self._calls - traced.calls_before, traced.calls)
        # One call of a later trace says nothing of how often it will come.
        if traced.calls_before and traced.calls <= 1:
            return Outlook(outlook.job)
        return dataclasses.replace(outlook, steps_left=outlook.steps_left * share)

    def _publish(self, traced: _Traced, session: Session) -> None:
        """Logs what is new, and lets later steps take the session's routes."""
        with self._lock:
            state = session.state
            if state is not traced.state:
                blank = self.step.blank_report(traced.role)
                try:
                    traced.report = reports.report_of(blank, state, self.options)
                except Exception as error:
                    session.give_up(error)
                    state = session.state
                    traced.report = reports.report_of(blank, state, self.options)
                self._priorities.update(traced.trace, state)
                self._enforce_strictness()
                if state.is_conclusive:
                    self._log(traced.role, traced.report, state)
                traced.state = state
            routes = {setting: each.routes for setting, each in traced.sessions.items()}
            traced.dispatcher.swap(routes)

    def _log(self, role: Role, report: FunctionReport, state: SessionState) -> None:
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
            traces = sorted(filter(None, self._traced.values()), key=lambda each: each.calls)
            by_role = {r: [t.report for t in traces if t.role is r and t.report] for r in Role}
            notes = (*self._notes, *(self._defects if traces else ()))
        merged = {role: reports.merged(each) for role, each in by_role.items() if each}
        if notes:
            own = merged.get(Role.WHOLE, self.step.blank_report())
            findings = reports.distinct((*own.findings, *notes))
            merged[Role.WHOLE] = dataclasses.replace(own, findings=findings)
        return tuple(merged.values())


def _take(route: Route, trace: Trace, inputs: list[tf.Tensor]) -> Any:
    try:
        return route.call(inputs)
    except tf.errors.OpError as error:
        if route.call is trace.function.call:
            user_errors.note_error_of_plain_step(error, lambda: trace.graph)
        else:
            user_errors.note_error_of_plan(error, lambda: trace.graph)
        raise


@atexit.register
def _end_every_job(process: int = os.getpid()) -> None:
    """A hand-written loop has no other end that the guard could see."""
    for function in list(_alive) if os.getpid() == process else ():
        if function.options.mode == "auto":
            function.end_job()
