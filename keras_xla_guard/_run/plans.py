"""The plans of one session, and the pieces of work that make them ready."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from keras_xla_guard._build.executable import Executable
from keras_xla_guard._build.gates import Kept
from keras_xla_guard._cache.folder import plans_folder
from keras_xla_guard._choose import memory
from keras_xla_guard._choose.autotuner import Search
from keras_xla_guard._choose.choice import Choice
from keras_xla_guard._compat.tf_internals import FlatCall
from keras_xla_guard._diagnose.target import Target
from keras_xla_guard._graph.definition import define
from keras_xla_guard._graph.function import Function
from keras_xla_guard._options import Options
from keras_xla_guard._rewrite.check_order import write_after_checks
from keras_xla_guard._run import work
from keras_xla_guard._run.candidate import Candidate
from keras_xla_guard._run.recall import Recall
from keras_xla_guard._run.routes import StepCall, unsupervised
from keras_xla_guard._run.step import Call
from keras_xla_guard._run.trace import Planning, Trace
from keras_xla_guard._run.work_slot import Work
from keras_xla_guard._trial.history import Signature
from keras_xla_guard._trial.snapshot import Snapshot, contents_of, with_contents
from keras_xla_guard._trial.verify import Request, Verdict


class Plans:
    def __init__(self, trace: Trace, target: Target, options: Options) -> None:
        self._trace, self._target, self._options = trace, target, options
        self.plain = trace.last_rung(target.default_device)
        self.planning: Planning | None = None
        self.new_search: Search | None = None
        self.candidates: dict[Choice, Candidate] = {}
        self.recall: Recall | None = None
        self.stock: Candidate | None = None

    def look_up(self) -> Recall | None:
        """What is known of this graph, if anything may be. Finding out takes an import."""
        has_a_folder = self._options.cache_dir or plans_folder()
        if self.recall is None and (has_a_folder or memory.knows(self._trace.architecture)):
            self.recall = work.recall_for(self._trace, self._target, self._options)
        return self.recall

    def planning_work(self) -> Work:
        def absorb(result: tuple[Planning, Search, Recall]) -> None:
            self.planning, self.new_search, self.recall = result

        return Work(
            functools.partial(work.plan, self._trace, self._target, self._options, self.recall),
            absorb,
        )

    def building_work(self, choice: Choice, needs_xla: bool) -> Work:
        def absorb(executable: Executable) -> None:
            self.candidates[choice] = Candidate(executable)

        assert self.planning is not None and self.recall is not None
        tuned = choice if self._options.mode == "auto" else None
        return Work(
            functools.partial(work.build, self.planning, tuned, self.recall.entry, needs_xla),
            absorb,
        )

    def verifying_work(self, choice: Choice, snapshot: Snapshot, request: Request) -> Work:
        def absorb(result: tuple[Executable, Verdict]) -> None:
            candidate.absorb(*result, snapshot.signature)
            if candidate.executable.policy.is_stock:
                self.take_stock_xla(candidate)

        assert self.recall is not None
        candidate = self.candidates[choice]
        arguments = candidate.executable, choice, snapshot, request, self.recall
        return Work(functools.partial(work.make_ready, *arguments), absorb)

    def take_stock_xla(self, stock: Candidate) -> None:
        """Makes it the last rung, and the only plan."""
        self.stock, self.candidates = stock, {}
        self.plain = unsupervised(self.feeding(stock.call()), self.plain)

    def keep_only(self, *choices: Choice | None) -> None:
        self.candidates = {c: each for c, each in self.candidates.items() if c in choices}

    def snapshot(self, call: Call, kept: Sequence[Kept], outlasts_the_step: bool) -> Snapshot:
        assert self.planning is not None
        inputs = self.with_streams(call.inputs)
        if outlasts_the_step:
            inputs = with_contents(inputs, contents_of(inputs, self.planning.copyable_variables))
        return Snapshot(call.signature, inputs, [(each.region, each.values) for each in kept])

    def with_streams(self, inputs: list[Any]) -> list[Any]:
        return self._trace.stream_states(self._target.default_device).after(inputs)

    def call_for(self, choice: Choice, signature: Signature) -> StepCall | None:
        if not choice.uses_xla:
            return self.plain
        call = self.candidates[choice].call_for(signature) if choice in self.candidates else None
        return call and self.feeding(call)

    def feeding(self, call: StepCall) -> StepCall:
        return self._trace.stream_states(self._target.default_device).feeding(call)

    @functools.cached_property
    def checked_plain(self) -> FlatCall:
        """The plain step, in which no weight is updated while a check may still fail."""
        assert self.planning is not None
        graph = self.planning.prepared.graph.copy()
        write_after_checks(graph)
        states = self._trace.stream_states(self._target.default_device)
        return states.feeding(Function(define(graph, "plain")))
