"""An engine that never runs a step, and learns all that it can without one."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import tensorflow as tf

from keras_xla_guard._build.region import Region
from keras_xla_guard._diagnose import errors
from keras_xla_guard._diagnose.target import is_present
from keras_xla_guard._explain.stand_ins import stand_in_inputs
from keras_xla_guard._graph.ir import Graph
from keras_xla_guard._options import Options
from keras_xla_guard._partition.plan import Policy, RegionPlan
from keras_xla_guard._rewrite.prepare import Prepared
from keras_xla_guard._run.engine import Engine
from keras_xla_guard._trial.copies import Copies
from keras_xla_guard._trial.lowering import lowering_failure
from keras_xla_guard._trial.rehearsal import rehearse
from keras_xla_guard._trial.verdicts import Failed, PlainFails


class Survey(Engine):
    def __init__(self, prepared: Prepared, policy: Policy, options: Options) -> None:
        super().__init__(prepared, policy, options, lambda: None)
        # The inputs of each region that has any, real or made up.
        self.examples: dict[Region, list[tf.Tensor]] = {}
        self._examined: set[Region] = set()

    def examine(self, inputs: list[tf.Tensor]) -> None:
        """Try or else lower each region, and mend the plan until nothing fails."""
        while True:
            if is_present(self.prepared.target.default_device):
                is_all_tried = self.rehearse(inputs, None)
            else:
                rehearse(self.plan, self.regions, self._arguments(inputs), self._run_plain)
                is_all_tried = False
            found = next(self._lowering_failures(inputs), None)
            if found is None:
                self.is_verified &= is_all_tried
                return
            self._adopt(self._ladder.retreat(self.policy, self.plan, *found))

    def regions_in_order(self, graph: Graph | None = None) -> Iterator[Region]:
        for unit in self.plan.schedules.get(graph or self.prepared.graph, ()):
            if isinstance(unit, RegionPlan):
                yield self.regions[unit]
            else:
                for body in unit.bodies:
                    yield from self.regions_in_order(body)

    def _try(self, region: Region, inputs: list[tf.Tensor]) -> list[tf.Tensor] | None:
        self.examples[region] = inputs
        self._examined.add(region)
        return super()._try(region, inputs)

    def _fail(self, region: Region, failure: Failed) -> None:
        # No other inputs will come to give it a second chance.
        super()._fail(region, dataclasses.replace(failure, may_be_chance=False))

    def _fails_plain(self, failure: PlainFails) -> None:
        self._note("example-fails", f"TensorFlow said: {errors.gist(failure.message)}")

    def _run_plain(
        self, region: Region, inputs: list[tf.Tensor], is_wanted: bool
    ) -> list[tf.Tensor] | None:
        self.examples[region] = inputs
        try:
            return region.plain(Copies(region, inputs).inputs) if is_wanted else None
        except tf.errors.OpError:
            return None

    def _lowering_failures(self, inputs: list[tf.Tensor]) -> Iterator[tuple[Region, Failed]]:
        known = self._arguments(inputs)
        for region, tensors in self.examples.items():
            known.update(zip(region.inputs, tensors, strict=True))
        for region in self.regions_in_order():
            if region in self._examined:
                continue
            example = self.examples.get(region)
            if example is None:
                example = stand_in_inputs(region, known, self.prepared.knowledge)
            if example is not None:
                self.examples[region] = example
                self._examined.add(region)
                failure = lowering_failure(region, example)
                if failure is not None:
                    yield region, failure
