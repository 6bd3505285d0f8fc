"""A probe's two forms: the plain graph, and the regions that the guard plans for it.

The regions run directly, with their rules and conditions. The guard's trial, its finite check and
its fallbacks would each hide a difference.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.conformance.batches import is_inexact
from benchmarks.conformance.case import Input, Probe
from keras_xla_guard._build.executable import compile_step
from keras_xla_guard._build.region import Region
from keras_xla_guard._compat.tf_internals import function_caller
from keras_xla_guard._diagnose.obstacles import Obstacle
from keras_xla_guard._diagnose.target import Target
from keras_xla_guard._graph.evaluate import run_node
from keras_xla_guard._graph.ir import Value
from keras_xla_guard._partition.plan import Policy, RegionPlan
from keras_xla_guard._rewrite.prepare import prepare
from keras_xla_guard._runtime.trace import current_target
from keras_xla_guard._trace.importer import import_graph


class PlainForm:
    def __init__(self, probe: Probe) -> None:
        self._function = probe.case.function
        self.inputs = [
            dataclasses.replace(each, dtype=each.dtype or probe.dtype) for each in probe.case.inputs
        ]
        self._variables = {
            place: tf.Variable(tf.zeros(each.shape, each.dtype))
            for place, each in enumerate(self.inputs)
            if each.is_variable
        }
        self._step = self._values
        self.traced = self._trace()
        # How many of the inputs, at their end, are incoming gradients.
        self.incoming = 0
        if probe.is_gradient:
            results = [each for each in self.traced.outputs if is_inexact(each.dtype)]
            self.inputs += [Input(tuple(each.shape), dtype=each.dtype.name) for each in results]
            self.incoming, self._step = len(results), self._gradients
            self.traced = self._trace()
        # A concrete function takes longer to bind its arguments than these graphs take to run.
        self._call = function_caller(self.traced.name.decode(), len(self.traced.outputs), True)
        self._captured = self.traced.captured_inputs

    def _trace(self) -> Any:
        specs = [tf.TensorSpec(each.shape, each.dtype) for each in self.inputs]
        return tf.function(self._step, autograph=False).get_concrete_function(*specs)

    def _values(self, *tensors: tf.Tensor) -> list[tf.Tensor]:
        result = self._function(*(self._variables.get(i, x) for i, x in enumerate(tensors)))
        results = [each for each in tf.nest.flatten(result) if tf.is_tensor(each)]
        return [tf.convert_to_tensor(each) for each in results + list(self._variables.values())]

    def _gradients(self, *tensors: tf.Tensor) -> list[tf.Tensor]:
        count = len(tensors) - self.incoming
        sources = [each for each in tensors[:count] if is_inexact(each.dtype)]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            results = [each for each in self._values(*tensors[:count]) if is_inexact(each.dtype)]
        gradients = tape.gradient(results, sources, list(tensors[count:])) if results else []
        return [tf.convert_to_tensor(each) for each in gradients if each is not None]

    def feed(self, arrays: Sequence[np.ndarray]) -> list[tf.Tensor]:
        """The arguments for `arrays`. It also resets the variables."""
        tensors = [tf.constant(array) for array in arrays]
        for place, variable in self._variables.items():
            variable.assign(tf.constant(arrays[place].copy()))
        return tensors

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [_array(each) for each in self._call(self.feed(arrays) + self._captured)]

    def run_eagerly(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [_array(each) for each in self._step(*self.feed(arrays))]


class XlaForm:
    def __init__(self, plain: PlainForm) -> None:
        self._plain, traced = plain, plain.traced
        target = self._target([*traced.inputs[: len(plain.inputs)], *traced.captured_inputs])
        prepared = prepare(import_graph(traced.graph), target)
        self._graph, self._executable = prepared.graph, compile_step(prepared, Policy())
        self.outside = {node.op for node in self._executable.plan.outside}
        # The guard would hide these, by running their ops outside XLA.
        self.broken_rules = [
            each.detail
            for each in prepared.obstacles.values()
            if isinstance(each, Obstacle) and "its rule failed" in each.detail
        ]
        self.rewritten = {node.op for node in self._graph.walk() if node.rewrite or node.bucket}
        self.has_regions = bool(self._executable.regions)

    def _target(self, inputs: list[tf.Tensor]) -> Target:
        return current_target(inputs)

    def _run(self, region: Region, inputs: list[tf.Tensor]) -> tuple[list[tf.Tensor], int]:
        return region.run_compiled(inputs)

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray] | None:
        """The results, or None if a condition fails, so that the guard would run plain."""
        given = self._plain.feed(arrays) + self._plain.traced.captured_inputs
        values = dict(zip(map(Value, self._graph.args), given, strict=True))

        def look_up(value: Value) -> tf.Tensor:
            return values[value] if value in values else run_node(value.node, [])[0]

        for unit in self._executable.plan.schedules[self._graph]:
            if isinstance(unit, RegionPlan):
                region = self._executable.regions[unit]
                outputs, failed_check = self._run(region, list(map(look_up, region.inputs)))
                if failed_check:
                    return None
            else:
                outputs = run_node(unit, list(map(look_up, unit.inputs)))
            values.update(zip(unit.outputs, outputs, strict=True))
        return [_array(look_up(value)) for value in self._graph.results]


def _array(tensor: tf.Tensor) -> np.ndarray:
    return np.array(tensor.numpy(), tensor.dtype.as_numpy_dtype)
