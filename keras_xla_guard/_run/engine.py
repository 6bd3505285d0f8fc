"""Runs the steps of one trace on one plan, and mends the plan as trials find faults.

A real step never launches XLA on shapes that have not passed a trial, so it is never retried.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf

from keras_xla_guard._build.gates import Gates
from keras_xla_guard._build.program import build_program
from keras_xla_guard._build.region import Region
from keras_xla_guard._build.whole_step import whole_step_call
from keras_xla_guard._compat.tf_internals import FlatCall
from keras_xla_guard._diagnose import hazards
from keras_xla_guard._diagnose.constants import constant_inputs
from keras_xla_guard._diagnose.target import complete_device
from keras_xla_guard._graph.ir import Node, Value, ancestors
from keras_xla_guard._options import Options
from keras_xla_guard._partition.plan import Plan, Policy, RegionPlan
from keras_xla_guard._partition.planner import make_plan
from keras_xla_guard._report.findings import Finding
from keras_xla_guard._rewrite.prepare import Prepared
from keras_xla_guard._run.admission import Admission
from keras_xla_guard._run.ladder import Ladder, give_up
from keras_xla_guard._trial import trial
from keras_xla_guard._trial.rehearsal import is_harmless, rehearse
from keras_xla_guard._trial.varying import foreseeably_varying, is_worth_splitting, varying_ops
from keras_xla_guard._trial.verdicts import Failed, Passed, PlainFails

_CHANCES = 3
_LARGEST_SAMPLE_BYTES = 256 << 20


@dataclasses.dataclass
class Record:
    """What trials have found of one region."""

    admission: Admission
    doubts: int = 0
    is_closed: bool = False
    was_passed_over: bool = False
    # The first few inputs, each with its step's signature, until it is clear what varies.
    samples: dict[Hashable, tuple[Hashable, list[tf.Tensor]]] | None = dataclasses.field(
        default_factory=dict
    )


class _Replan(Exception):
    def __init__(self, policy: Policy) -> None:
        self.policy = policy


class Engine:
    def __init__(
        self, prepared: Prepared, policy: Policy, options: Options, announce: Callable[[], None]
    ) -> None:
        self.prepared, self._options, self._announce = prepared, options, announce
        self.notes: dict[Finding, None] = {}
        self.records: dict[Region, Record] = {}
        self.is_verified = options.verify
        self.trials = 0
        self._ladder = Ladder(prepared.graph)
        self._by_content: dict[Hashable, Region] = {}
        self._signature: Hashable = None
        # Steps whose shapes came before a split, which the new regions have not counted.
        self._seen_before_split: set[Hashable] = set()
        # A plain sampler keeps its place in its stream inside the program, which must then stay.
        self._has_streams = any(map(hazards.keeps_a_seeded_stream, prepared.graph.walk()))
        self.is_pinned = False
        self._host = complete_device("/device:CPU:0", prepared.target.default_device)
        self._gates = Gates(self._host)
        if self._has_streams:
            # Its regions cannot be split later.
            policy = dataclasses.replace(policy, varying=foreseeably_varying(prepared))
        self._adopt(policy)

    def _adopt(self, policy: Policy) -> None:
        while True:
            plan = make_plan(self.prepared, policy)
            try:
                regions = {each: self._region(each, plan, policy) for each in plan.regions}
                break
            except _Replan as change:
                policy = change.policy
        is_direct = not self._has_streams and _follows_from_arguments(self.prepared, plan, regions)
        state = dict(policy=policy, plan=plan, regions=regions, is_direct=is_direct, _program=None)
        # In one go, so that an interrupt cannot leave half a plan.
        vars(self).update(state)

    policy: Policy
    plan: Plan
    regions: dict[RegionPlan, Region]
    # Whether a step's signature settles every region's shapes, so that no gate is needed.
    is_direct: bool
    _program: FlatCall | None

    def _region(self, wanted: RegionPlan, plan: Plan, policy: Policy) -> Region:
        padded = plan.padded.intersection(wanted.walk())
        content = (tuple(wanted.nodes), tuple(wanted.outputs), wanted.colour, padded)
        if content not in self._by_content:
            try:
                region = Region(wanted, padded)
            except Exception as error:
                detail = f"The guard could not build it ({type(error).__name__}: {error})."
                raise _Replan(give_up(policy, wanted.walk(), detail)) from error
            self.records[region] = Record(Admission(self._options))
            self._by_content[content] = region
        return self._by_content[content]

    @property
    def program(self) -> FlatCall:
        if self._program is None:
            parts, is_gated = (self.prepared.graph, self.plan, self.regions), not self.is_direct
            whole = None if is_gated else whole_step_call(*parts)
            self._program = whole or build_program(*parts, self._host, is_gated)
        return self._program

    @property
    def takes_no_more_shapes(self) -> bool:
        return any(self.records[region].is_closed for region in self.regions.values())

    def gated_call(self) -> FlatCall:
        """Runs a step. Its last output says whether `learn` has anything to do."""
        program, tables = self.program, self._gates.handles
        self.is_pinned = self._has_streams
        return lambda inputs: program(inputs + tables)

    def rehearse(self, inputs: list[tf.Tensor], signature: Hashable) -> bool:
        """Try what can be tried before a step. Returns whether every region may run in XLA."""
        self._signature = signature
        return self._rehearse(self._arguments(inputs))

    def learn(self, inputs: list[tf.Tensor], signature: Hashable) -> None:
        """Try the regions that have just run plain, on the inputs that they left behind."""
        self._signature, known = signature, self._arguments(inputs)
        misses = []
        for region, kept in self._gates.take_misses({r.serial: r for r in self.regions.values()}):
            rest = iter(kept)
            tensors = [
                self._handle(v, known) if v.dtype == tf.resource else next(rest)
                for v in region.inputs
            ]
            misses.append((region, tensors))
        try:
            for region, tensors in misses:
                self._try(region, tensors)
        except _Replan as change:
            self._adopt(change.policy)
            for region, tensors in misses:
                known.update(zip(region.inputs, tensors, strict=True))
            self._rehearse(known)

    def _arguments(self, inputs: list[tf.Tensor]) -> dict[Value, tf.Tensor]:
        return dict(zip(map(Value, self.prepared.graph.args), inputs, strict=True))

    def _handle(self, value: Value, arguments: dict[Value, tf.Tensor]) -> tf.Tensor:
        while value not in arguments:
            value = self.prepared.knowledge.outer_value[value]
        return arguments[value]

    def _rehearse(self, known: dict[Value, tf.Tensor]) -> bool:
        while True:
            approved: set[Region] = set()
            try:
                rehearse(self.plan, self.regions, known, functools.partial(self._visit, approved))
                return len(approved) == len(self.regions)
            except _Replan as change:
                self._adopt(change.policy)

    def _visit(
        self, approved: set[Region], region: Region, inputs: list[tf.Tensor], is_wanted: bool
    ) -> list[tf.Tensor] | None:
        outputs = self._try(region, inputs)
        if region.key(inputs) not in self.records[region].admission.approved:
            return None
        approved.add(region)
        return trial.compiled_outputs(region, inputs) if is_wanted and outputs is None else outputs

    def _try(self, region: Region, inputs: list[tf.Tensor]) -> list[tf.Tensor] | None:
        record, key = self.records[region], region.key(inputs)
        admission = record.admission
        if key in admission.approved or record.is_closed:
            return None
        has_an_empty_input = _has_an_empty_input(region, inputs)
        self._split_off_what_varies(region, key, inputs, has_an_empty_input)
        if has_an_empty_input:
            record.was_passed_over = True
            self._note("shape-plain")
            return None
        if admission.is_full:
            self._note("shape-limit", f"max_shapes is {self._options.max_shapes}.")
            self._close(region)
        if not admission.is_due(key, self._signature in self._seen_before_split):
            return None
        self._announce()
        self.trials += 1
        verdict = trial.run_trial(region, inputs, self.plan, self._options.verify)
        if isinstance(verdict, Failed):
            self._fail(region, verdict)
        if isinstance(verdict, PlainFails):
            self._fails_plain(verdict)
        if not isinstance(verdict, Passed):
            return None
        if self._options.verify and not verdict.is_verified:
            self.is_verified = False
            self._note("not-verified")
        if len(admission.approved) == 2:
            self._note("recompiled", _what_changed(key, next(iter(admission.approved))))
        self._gates.approve(region, inputs)
        admission.approved.add(key)
        return verdict.outputs

    def _fails_plain(self, failure: PlainFails) -> None:
        """The step itself is about to raise that error."""

    def _fail(self, region: Region, failure: Failed) -> None:
        record = self.records[region]
        record.doubts += 1
        if failure.may_be_chance and record.doubts < _CHANCES:
            return
        if not self.is_pinned:
            raise _Replan(self._ladder.retreat(self.policy, self.plan, region, failure))
        self._note("region-plain", failure.detail)
        self._close(region)

    def _split_off_what_varies(
        self, region: Region, key: Hashable, inputs: list[tf.Tensor], is_urgent: bool
    ) -> None:
        record = self.records[region]
        if record.samples is None or not (region.unsized or region.lowered.constants):
            return
        size = sum(t.shape.num_elements() * t.dtype.size for t in inputs if t.dtype.is_numeric)
        if self.is_pinned or region.plan.colour.is_varying or size > _LARGEST_SAMPLE_BYTES:
            record.samples = None
            return
        record.samples[key] = self._signature, inputs
        signatures, samples = zip(*record.samples.values(), strict=True)
        # Two shapes may be a full batch and a short one, unless the steps were alike.
        are_alike = len(set(signatures)) == 1 and bool(signatures[0])
        if len(samples) < (2 if is_urgent or are_alike else 3):
            return
        record.samples = None
        varying = varying_ops(region, samples, self.plan.padded_values)
        if varying and is_worth_splitting(region, varying, self.is_direct):
            if len(set(signatures)) == len(signatures):
                self._seen_before_split.update(signatures)
            raise _Replan(dataclasses.replace(self.policy, varying=self.policy.varying | varying))

    def _close(self, region: Region) -> None:
        self.records[region].is_closed = True
        self._gates.close(region)

    def close_all(self) -> None:
        for region in self.regions.values():
            self._close(region)

    def _note(self, finding: str, detail: str = "") -> None:
        self.notes.setdefault(Finding(finding, detail=detail))


def _follows_from_arguments(
    prepared: Prepared, plan: Plan, regions: dict[RegionPlan, Region]
) -> bool:
    if plan.sized_by_data or any(each.depth or each.colour.is_varying for each in regions):
        return False
    fed = [value.node for region in regions.values() for value in region.inputs]
    return all(_keeps_shapes_known(node, prepared, plan) for node in ancestors(fed, _data_sources))


def _data_sources(node: Node) -> list[Node]:
    return [value.node for value in node.inputs]


def _keeps_shapes_known(node: Node, prepared: Prepared, plan: Plan) -> bool:
    """Whether a rehearsal can run it, and finds the shapes that every such step will have."""
    if node not in plan.outside:
        return True
    is_sized = node not in prepared.obstacles or all(s.is_fully_defined() for s in node.shapes)
    is_sized = is_sized and all(
        v in prepared.knowledge for v in constant_inputs(node, prepared.knowledge)
    )
    return is_sized and not node.bodies and is_harmless(node)


def _has_an_empty_input(region: Region, inputs: list[tf.Tensor]) -> bool:
    unsized = [index for index in region.unsized if index not in region.lowered.constants]
    if not any(node.bodies for node in region.plan.nodes):
        # An empty list of axes or indices is everyday work, except to a loop.
        unsized = [index for index in unsized if not inputs[index].dtype.is_integer]
    return any(
        inputs[i].shape.num_elements() == 0 and 0 not in _dimensions(region, i) for i in unsized
    )


def _dimensions(region: Region, index: int) -> list[int | None]:
    shape = region.inputs[index].shape
    return [] if shape.rank is None else shape.as_list()


def _what_changed(key: Any, earlier: Any) -> str:
    for new, old in zip(key[0], earlier[0], strict=True):
        if new != old:
            return f"An input came with the shape {list(old)}, and then with {list(new)}."
    return "A size that comes from the data took a new value."
