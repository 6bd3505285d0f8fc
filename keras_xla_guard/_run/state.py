"""A session as it stands at one moment. Reports are made from this alone."""

from __future__ import annotations

import dataclasses

from keras_xla_guard._build.executable import Executable
from keras_xla_guard._choose.chooser import Chooser
from keras_xla_guard._report.findings import Finding
from keras_xla_guard._report.functions import Timing
from keras_xla_guard._run.plans import Plans
from keras_xla_guard._trial.history import History


@dataclasses.dataclass(frozen=True)
class SessionState:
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


def state_of(
    chooser: Chooser, plans: Plans, has_work_under_way: bool, has_ended: bool
) -> SessionState:
    champion = plans.stock or plans.candidates.get(chooser.tuner.champion)
    is_planning = has_work_under_way and not chooser.has_started
    standing = None if plans.stock else chooser.standing(has_ended)
    if is_planning:
        standing = Finding("still-timing", detail="Steps are running plain while XLA is prepared.")
    is_open = is_planning or chooser.is_challenged or (champion and not champion.is_conclusive)
    return SessionState(
        champion.executable if champion else None,
        champion.shapes.history if champion else {},
        standing,
        (
            *(champion.findings if champion else ()),
            *(plans.recall.findings if plans.recall else ()),
        ),
        chooser.timings(),
        chooser.seconds,
        plans.planning.matched_outside if plans.planning else frozenset(),
        has_ended or not is_open,
    )
