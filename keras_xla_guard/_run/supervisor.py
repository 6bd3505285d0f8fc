"""Everything that the guard knows about one function, across all its traces."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Collection
from typing import Any, NamedTuple

from keras_xla_guard._compat import tf_internals
from keras_xla_guard._diagnose.requests import name_of
from keras_xla_guard._diagnose.situations import unsupported_situation
from keras_xla_guard._options import Options
from keras_xla_guard._report.findings import Finding
from keras_xla_guard._report.functions import FunctionReport
from keras_xla_guard._report.report import Report, StrictModeError
from keras_xla_guard._run.admission import Admission
from keras_xla_guard._run.collector import collector_paused
from keras_xla_guard._run.journal import Journal
from keras_xla_guard._run.runner import Runner, fault_finding
from keras_xla_guard._run.trace import MOST_OPS, Trace
from keras_xla_guard._trace.importer import TooLargeError


class _TraceKey(NamedTuple):
    """TensorFlow makes several functions of one graph: for inference, and for each kind of tape."""

    graph: Any
    role: str
    outputs: int


class Supervisor:
    def __init__(self, name: str, options: Options, layer_names: Collection[str] = ()) -> None:
        self.name, self._layer_names = name, layer_names
        self.calls = 0
        self._lock = threading.RLock()
        self._traces: dict[_TraceKey, Trace] = {}
        self.reset(options)

    def reset(self, options: Options) -> None:
        """Plan afresh. The traces stay, and with them the places in their random streams."""
        self.options = options
        self._runners: dict[_TraceKey, Runner | None] = {}
        self._journals: dict[str, Journal] = {}
        # The runners that have something to report, by name, the latest last.
        self._reporting: dict[str, dict[Runner, None]] = {}
        self._notes: dict[Finding, None] = {}
        # A `tf.function` without a signature has a trace for each shape.
        self._admission = Admission(options)

    def runner_for(
        self, traced: Any, role: str, outputs: int, only_marked: bool = False
    ) -> Runner | None:
        if self.options.is_off:
            return None
        self.calls += 1
        key = _TraceKey(traced, role, outputs)
        if key not in self._runners:
            with self._lock, tf_internals.unobserved(), collector_paused():
                if key not in self._runners:
                    self._runners[key] = self._new_runner(key, only_marked)
        return self._runners[key]

    def _new_runner(self, key: _TraceKey, only_marked: bool) -> Runner | None:
        traced, role, _ = key
        try:
            reason = unsupported_situation(traced=traced)
            if not reason:
                trace = self._traces.get(key) or Trace(traced, only_marked)
                self._traces[key] = trace
                return Runner(trace, f"{self.name} ({role})" if role else self.name, self)
            finding = Finding("not-applicable", detail=reason)
        except TooLargeError:
            finding = Finding("too-large", detail=f"It has more than {MOST_OPS:,} ops.")
        except Exception as error:
            finding = fault_finding(error)
        self.note(finding)
        return None

    def admits(self, runner: Runner) -> bool:
        with self._lock:
            admission = self._admission
            if admission.is_full:
                self.note(
                    Finding("shape-limit", detail=f"max_shapes is {self.options.max_shapes}.")
                )
            # A plain sampler's place in its stream cannot move to another plan later.
            has_streams = runner.trace.has_plain_streams
            is_due = admission.is_due(runner) or (has_streams and not admission.is_full)
            if is_due:
                admission.approved.add(runner)
            if len(admission.approved) > 2 and runner.name == self.name:
                self.note(Finding("recompiled", detail="The function was traced for a new input."))
            return is_due or runner in admission.approved

    def note(self, finding: Finding) -> None:
        is_new = finding not in self._notes
        self._notes[finding] = None
        self._enforce_strictness()
        if is_new:
            self._journal(self.name).update(FunctionReport(self.name, findings=(finding,)))

    def announce(self) -> None:
        self._journal(self.name).announce()

    def publish(self, runner: Runner, is_final: bool) -> None:
        runners = self._reporting.setdefault(runner.name, {})
        runners.pop(runner, None)
        runners[runner] = None
        self._enforce_strictness()
        if is_final:
            report = runner.report
            self._journal(runner.name).update(report)
            if report.stages:
                self._note_unmatched()

    def _note_unmatched(self) -> None:
        matched = {name for trace in self._traces.values() for name in trace.matched_outside}
        unmatched = [name for name in map(name_of, self.options.outside) if name not in matched]
        if self.name in ("test", "predict"):
            # Gradients, losses and dropout are rightly missing from these steps.
            unmatched = [
                name
                for name in unmatched
                if name not in self._layer_names and tf_internals.op_def(name) is None
            ]
        if unmatched:
            detail = f"Not found: {', '.join(map(repr, unmatched))}."
            self.note(Finding("outside-unmatched", detail=detail))

    def _journal(self, name: str) -> Journal:
        return self._journals.setdefault(name, Journal(name, self.options.verbose))

    def _enforce_strictness(self) -> None:
        if self.options.mode == "strict":
            report = Report(self.reports())
            tolerated = ("user-outside", "not-applicable", "collective")
            kinds = {f.kind.outcome for f in report.findings if f.id not in tolerated}
            if kinds & {"outside", "plain"}:
                raise StrictModeError(report)

    def reports(self) -> tuple[FunctionReport, ...]:
        reports = {}
        for name, runners in list(self._reporting.items()):
            # The trace that runs most often gives the figures.
            each = [runner.report for runner in sorted(runners, key=lambda runner: runner.calls)]
            # A trace for a rare shape, which was never worth compiling, does not speak for all.
            tried = [report for report in each if report.stages or report.timings] or each
            findings = dict.fromkeys(f for report in reversed(tried) for f in report.findings)
            findings.update(dict.fromkeys(f for r in each for f in r.findings if f.kind.is_warning))
            seconds = sum(report.startup_seconds for report in each)
            reports[name] = dataclasses.replace(
                tried[-1], findings=tuple(findings), startup_seconds=seconds
            )
        if self._notes:
            own = reports.get(self.name, FunctionReport(self.name))
            findings = dict.fromkeys((*own.findings, *self._notes))
            reports[self.name] = dataclasses.replace(own, findings=tuple(findings))
        return tuple(reports.values())
