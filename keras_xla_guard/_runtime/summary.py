"""A session as it stands at one moment. Reports are made from this alone."""

from __future__ import annotations

import dataclasses

from keras_xla_guard._build.executable import Executable
from keras_xla_guard._report.findings import Finding
from keras_xla_guard._report.functions import Timing
from keras_xla_guard._trial.history import History


@dataclasses.dataclass(frozen=True)
class Summary:
    # The plan that runs the steps. None while they run plain.
    executable: Executable | None = None
    history: History = dataclasses.field(default_factory=dict)
    # How the choice of a plan stands.
    standing: Finding | None = None
    findings: tuple[Finding, ...] = ()
    timings: tuple[Timing, ...] = ()
    # The time spent on anything but steps.
    startup_seconds: float = 0.0
    # The entries of the `outside` option that match an op.
    matched_outside: frozenset[str] = frozenset()
    # Whether it is worth logging: no race or first trial is under way.
    is_conclusive: bool = False
    plain_can_run: bool = True
    # Why XLA can compile nothing in this process, if it cannot.
    defect: Finding | None = None
