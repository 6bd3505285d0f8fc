"""Logs what the guard does to one function, each thing once."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Hashable

from keras_xla_guard._compat import tf_internals
from keras_xla_guard._report import log, text
from keras_xla_guard._report.findings import Finding
from keras_xla_guard._report.functions import FunctionReport
from keras_xla_guard._report.time_spent import TimeSpent

# Warnings that may befall one worker alone, so that the chief cannot tell of it.
_LOCAL = frozenset(
    """wrong-result not-finite not-finite-caught region-plain guard-fault not-verified
    out-of-memory shape-limit cache-unusable""".split()
)

# Nearly every model has these, and they need no attention. The report keeps them.
_ROUTINE = frozenset({"random-rewritten", "loop-bounded", "products-merged", "updated-in-place"})
# The closing line of a job stands for these.
_ABOUT_TIME = ("too-short", "steps-merged", "steps-single")


class EventLog:
    def __init__(
        self, function: FunctionReport, verbose: int, start_new_line: Callable[[], bool] = bool
    ) -> None:
        """`function` need only have the name."""
        self._function, self._verbose = function, verbose
        self._start_new_line = start_new_line
        self._lock = threading.RLock()
        self._told: set[Hashable] = set()
        self._has_announced = self._has_summed_up = False

    def announce(self, is_reused: bool) -> None:
        with self._lock:
            if self._verbose and not self._has_announced and tf_internals.is_chief():
                self._has_announced = True
                step = text.step_name(self._function)
                work = f"reusing the code of {step}" if is_reused else f"compiling {step} with XLA"
                self._emit(f"{text.PREFIX}{work}...")

    def update(self, report: FunctionReport) -> None:
        with self._lock:
            news = [finding for finding in report.findings if _event(finding) not in self._told]
            self._told.update(map(_event, news))
            if tf_internals.is_chief():
                self._tell(report, news)
            else:
                self._warn([finding for finding in news if finding.id in _LOCAL])

    def close(self, spent: TimeSpent) -> None:
        if self._verbose and tf_internals.is_chief():
            self._emit(text.PREFIX + text.printable(str(spent)))

    def _tell(self, report: FunctionReport, news: list[Finding]) -> None:
        others = [each for each in news if not each.kind.is_warning]
        # A compilation that was announced and has come to nothing needs its reason.
        is_owed = self._has_announced and not self._has_summed_up
        unsaid = set(_ABOUT_TIME) - ({"too-short"} if is_owed else set())
        about_the_plan = [each for each in others if each.id not in unsaid]
        in_brief = [f for f in about_the_plan if self._verbose == 1 and f.id not in _ROUTINE]
        is_about_the_plan = report.stages or about_the_plan
        if self._verbose and not self._has_summed_up and is_about_the_plan:
            self._has_summed_up = True
            self._emit(text.summary(report, in_brief))
        elif in_brief:
            self._emit(f"{text.PREFIX}in {text.step_name(report)}:{text.in_brief(in_brief)}")
        for alike in text.grouped(others if self._verbose == 2 else []):
            self._emit(text.PREFIX + text.in_full(report, alike))
        self._warn(news)

    def _emit(self, message: str, is_warning: bool = False) -> None:
        log.emit(message, is_warning=is_warning, on_a_new_line=self._start_new_line())

    def _warn(self, findings: list[Finding]) -> None:
        for alike in text.grouped([finding for finding in findings if finding.kind.is_warning]):
            self._emit(text.PREFIX + text.in_full(self._function, alike), is_warning=True)


def _event(finding: Finding) -> Hashable:
    """What makes a finding news. Figures that drift, such as a speed-up, do not."""
    if finding.id == "plan-chosen":
        return re.split(r"[,:.]", finding.detail)[0]
    if finding.id == "too-short":
        return re.sub(r"[\d.]", "", finding.detail.partition(":")[0])
    is_told_once = finding.id in ("recompiled", "lengths-padded", "still-timing", *_ABOUT_TIME)
    return finding.id if is_told_once else finding
