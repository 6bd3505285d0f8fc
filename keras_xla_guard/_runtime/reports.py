"""The report of a guarded function, as a pure function of its sessions' states."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Collection, Iterable, Sequence

from keras_xla_guard._build.executable import Executable
from keras_xla_guard._compat import tf_internals
from keras_xla_guard._diagnose.requests import name_of
from keras_xla_guard._options import Options
from keras_xla_guard._report.findings import Finding
from keras_xla_guard._report.functions import FunctionReport
from keras_xla_guard._runtime.describe import describe
from keras_xla_guard._runtime.step import Step
from keras_xla_guard._runtime.summary import Summary

_descriptions: weakref.WeakKeyDictionary[Executable, tuple[object, FunctionReport]] = (
    weakref.WeakKeyDictionary()
)


def report_of(blank: FunctionReport, state: Summary, options: Options) -> FunctionReport:
    report, standing = blank, state.standing
    if state.executable is not None:
        was_compared = options.verify and state.plain_can_run
        report = _described(blank, state, was_compared)
        # A plan that leaves nothing to XLA was no choice.
        standing = standing if state.executable.regions else None
    findings = (*filter(None, [standing]), *report.findings, *state.findings)
    return dataclasses.replace(
        report, findings=findings, startup_seconds=state.startup_seconds, timings=state.timings
    )


def _described(blank: FunctionReport, state: Summary, was_compared: bool) -> FunctionReport:
    """Timings change with every look at a step, and a plan has too many ops to read each time."""
    assert state.executable is not None
    key = blank, was_compared, list(state.history.values())
    earlier = _descriptions.get(state.executable)
    if earlier is None or earlier[0] != key:
        earlier = key, describe(blank, state.executable, state.history, was_compared)
        _descriptions[state.executable] = earlier
    return earlier[1]


def without_evidence(report: FunctionReport) -> FunctionReport:
    """Evidence holds ops, and through them the weights of their model."""
    findings = tuple(dataclasses.replace(each, evidence=None) for each in report.findings)
    return dataclasses.replace(report, findings=findings)


def merged(reports: Sequence[FunctionReport]) -> FunctionReport:
    """Those of a function's traces. The last, of the one that runs most, gives the figures."""
    # A trace for a rare shape, which was never worth compiling, does not speak for all.
    tried = [report for report in reports if report.stages or report.timings] or reports
    findings = [finding for report in reversed(tried) for finding in report.findings]
    findings += [each for report in reports for each in report.findings if each.kind.is_warning]
    if any(each.id in ("plan-chosen", "still-timing") for each in findings):
        findings = [each for each in findings if each.id != "too-short"]
    seconds = sum(report.startup_seconds for report in reports)
    return dataclasses.replace(tried[-1], findings=distinct(findings), startup_seconds=seconds)


def distinct(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """The first of each, where those that only give a standing count as the same."""
    first: dict[object, Finding] = {}
    for finding in findings:
        first.setdefault(finding.id if finding.id in _STANDINGS else finding, finding)
    return tuple(first.values())


_STANDINGS = frozenset(
    {
        "plan-chosen",
        "still-timing",
        "too-short",
        "recompiled",
        "steps-merged",
        "steps-single",
        "lengths-padded",
    }
)


def unmatched_outside(options: Options, step: Step, matched: Collection[str]) -> list[Finding]:
    """A finding for the entries of `outside` that name nothing, if there are any."""
    names = [name for name in map(name_of, options.outside) if name not in matched]
    if not step.has_gradients:
        names = [n for n in names if n not in step.layer_names and tf_internals.op_def(n) is None]
    detail = f"Not found: {', '.join(map(repr, names))}."
    return [Finding("outside-unmatched", detail=detail)] if names else []
