"""The plans of one trace under one setting of device and determinism, and the choice among them."""

from __future__ import annotations

import dataclasses
import functools
from typing import Protocol

from keras_xla_guard._choose import candidates, memory, outcome
from keras_xla_guard._choose.budget import Budget, Job
from keras_xla_guard._choose.candidates import Choice
from keras_xla_guard._choose.tuner import Tuner
from keras_xla_guard._diagnose import hazards
from keras_xla_guard._diagnose.target import Target
from keras_xla_guard._options import Options
from keras_xla_guard._partition.plan import Policy
from keras_xla_guard._report.findings import Finding
from keras_xla_guard._report.functions import FunctionReport, Timing
from keras_xla_guard._rewrite.prepare import Prepared
from keras_xla_guard._run.describe import describe
from keras_xla_guard._run.engine import Engine
from keras_xla_guard._run.lane import Host, Lane
from keras_xla_guard._run.trace import Trace

# Where no clock may decide, an evaluation or prediction of fewer steps is not compiled.
_STEPS_OF_A_SHORT_JOB = 100


class Driver(Host, Job, Protocol):
    name: str
    seconds: float

    def announce(self) -> None: ...


class Plans:
    def __init__(self, trace: Trace, target: Target, options: Options, driver: Driver) -> None:
        self._trace, self._target, self._options, self._driver = trace, target, options, driver
        self.lanes: dict[Choice, Lane] = {}
        self._notes: list[Finding] = []
        self._key = memory.key_for(trace.graph, target, options)
        self._stored = self._load()
        self._entry = self._stored or memory.recall(self._key)
        self._steps, self._fixed = 0, None if options.mode == "auto" else frozenset[str]()
        self.tuner: Tuner | None = None
        if options.mode == "auto" and not self._reason_for_fixed_rule():
            budget = Budget(sum(1 for _ in trace.graph.walk()), driver)
            known = self._entry.shares if self._entry and self._entry.shares else None
            self.tuner = Tuner(budget, lambda: self._prepared[0], lambda: driver.seconds, known)
            if known and self._stored:
                self.tuner.settle(known)

    def _load(self) -> memory.Entry | None:
        try:
            return (
                memory.load(self._key, self._options.cache_dir) if self._options.cache_dir else None
            )
        except memory.UnusableCache as problem:
            self._notes.append(Finding("cache-unusable", detail=str(problem)))
            return None

    def _reason_for_fixed_rule(self) -> str:
        if self._target.deterministic:
            return "op determinism is on"
        if self._trace.has_plain_streams:
            return "a seeded sampler cannot change plans"
        has_collectives = any(map(hazards.is_collective, self._trace.graph.walk()))
        is_cluster = "job:localhost" not in self._target.default_device
        return "all workers must round alike" if has_collectives and is_cluster else ""

    @functools.cached_property
    def _prepared(self) -> tuple[Prepared, Policy]:
        prepared, policy = self._trace.prepare(self._target, self._options)
        return prepared, self._entry.applied_to(prepared.graph, policy) if self._entry else policy

    @property
    def is_settled(self) -> bool:
        return self.tuner.is_settled if self.tuner else self._fixed is not None

    @property
    def is_racing(self) -> bool:
        return self.tuner is not None and self.tuner.is_racing

    @property
    def best(self) -> Choice:
        return self.tuner.champion if self.tuner else self._fixed

    def choose(self) -> Choice:
        """The plan for the next step."""
        if self.tuner is not None:
            return self.tuner.choose()
        self._steps += 1
        if self._fixed is None and (self._trace.has_plain_streams or not self._is_short()):
            self._fixed = candidates.first_guess(self._prepared[0])
        return self._fixed

    def _is_short(self) -> bool:
        calls = self._driver.calls_left() if self._driver.name in ("test", "predict") else None
        return calls is not None and max(calls, self._steps) < _STEPS_OF_A_SHORT_JOB

    def lane(self, choice: frozenset[str]) -> Lane:
        if choice not in self.lanes:
            prepared, policy = self._prepared
            for lane in self.lanes.values():
                learned = memory.Entry.of(prepared.graph, lane.engine.policy, {})
                policy = learned.applied_to(prepared.graph, policy)
            if self._options.mode == "auto":
                policy = candidates.policy_for(choice, prepared, policy)
            engine = Engine(prepared, policy, self._options, self._driver.announce)
            self.lanes[choice] = Lane(engine, lambda: self._trace.plain, self._driver)
        return self.lanes[choice]

    def remember(self) -> None:
        """Store what has been learned, and let the losing plans go."""
        if not self.lanes or self.is_racing:
            return
        lane = self.lanes.get(self.best) or next(reversed(self.lanes.values()))
        shares = dict(self.tuner.shares) if self.tuner else {}
        entry = memory.Entry.of(self._prepared[0].graph, lane.engine.policy, shares)
        self.lanes = {choice: lane for choice, lane in self.lanes.items() if choice == self.best}
        if entry != self._stored:
            self._stored = entry
            try:
                memory.store(self._key, entry, self._options.cache_dir)
            except memory.UnusableCache as problem:
                self._notes.append(Finding("cache-unusable", detail=str(problem)))

    def progress(self) -> object:
        """Changes whenever the report may have."""
        engine = self.lanes[self.best].engine if self.best in self.lanes else None
        state = engine and (id(engine.plan), engine.trials, len(engine.notes))
        return state, self.best, len(self._notes), getattr(self._verdict(), "id", None)

    def report(self) -> FunctionReport:
        name, lane = self._driver.name, self.lanes.get(self.best)
        report = describe(name, lane.engine) if lane else FunctionReport(name)
        findings = (*filter(None, [self._verdict()]), *report.findings, *self._notes)
        seconds, timings = self._driver.seconds, tuple(self._timings())
        return dataclasses.replace(
            report, findings=findings, startup_seconds=seconds, timings=timings
        )

    def _timings(self) -> list[Timing]:
        tuner = self.tuner
        if tuner is None or not tuner.has_started or not tuner.plain_seconds:
            return []
        return [
            Timing(candidates.name_of(choice), share * tuner.plain_seconds, choice == self.best)
            for choice, share in tuner.shares.items()
        ]

    def _verdict(self) -> Finding | None:
        tuner, name = self.tuner, candidates.name_of(self.best)
        if self._options.mode != "auto":
            return None
        if tuner is not None and tuner.is_racing:
            return Finding("still-timing", detail=outcome.so_far(tuner, self._driver.seconds))
        if tuner is None and self._fixed is not None:
            reason = self._reason_for_fixed_rule()
            return Finding("plan-chosen", detail=f"Chose {name} by a fixed rule, as {reason}.")
        if tuner is None or not tuner.has_started:
            is_short = tuner is None or tuner.budget.is_known_to_be_short
            return Finding("too-short") if is_short else None
        return Finding("plan-chosen", detail=outcome.in_words(tuner, self._driver.seconds))
