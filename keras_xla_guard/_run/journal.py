"""Logs what the guard does to one function, each thing once."""

from __future__ import annotations

from keras_xla_guard._compat import keras_internals, tf_internals
from keras_xla_guard._report import log, text
from keras_xla_guard._report.findings import Finding
from keras_xla_guard._report.functions import FunctionReport

# Warnings that may befall one worker alone, so that the chief cannot tell of it.
_LOCAL = frozenset(
    "wrong-result region-plain guard-fault not-verified shape-limit cache-unusable".split()
)


class Journal:
    def __init__(self, name: str, verbose: int) -> None:
        self._name, self._verbose = name, verbose
        self._told: set[Finding] = set()
        self._has_announced = self._has_summed_up = False

    def announce(self) -> None:
        if self._verbose and not self._has_announced and tf_internals.is_chief():
            self._has_announced = True
            _emit(f"{text.PREFIX}compiling {text.step_name(self._name)} with XLA...")

    def update(self, report: FunctionReport) -> None:
        if tf_internals.is_chief():
            self._tell_all(report)
        else:
            news = [f for f in report.findings if f.id in _LOCAL and f not in self._told]
            self._told.update(news)
            self._warn(news)

    def _tell_all(self, report: FunctionReport) -> None:
        too_short = Finding("too-short")
        if too_short in report.findings and too_short not in self._told:
            self._told.add(too_short)
            # The summary is kept for the day on which the function is compiled after all.
            if self._verbose and not self._has_announced:
                _emit(text.summary(report, [too_short]))
        news = [finding for finding in report.findings if finding not in self._told]
        self._told.update(news)
        others = [finding for finding in news if not finding.kind.is_warning]
        in_brief = others if self._verbose == 1 else []
        if self._verbose and not self._has_summed_up and (report.stages or others):
            self._has_summed_up = True
            _emit(text.summary(report, in_brief))
        elif in_brief:
            _emit(f"{text.PREFIX}in {text.step_name(self._name)}:{text.in_brief(in_brief)}")
        for alike in text.grouped(others if self._verbose == 2 else []):
            _emit(text.PREFIX + text.in_full(self._name, alike))
        self._warn(news)

    def _warn(self, findings: list[Finding]) -> None:
        for alike in text.grouped([finding for finding in findings if finding.kind.is_warning]):
            _emit(text.PREFIX + text.in_full(self._name, alike), is_warning=True)


def _emit(message: str, is_warning: bool = False) -> None:
    log.emit(
        message, is_warning=is_warning, on_a_new_line=keras_internals.progress_bar_is_mid_line()
    )
