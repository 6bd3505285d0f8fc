"""One region, in its plain form and in the form that XLA compiles."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Collection, Hashable, Iterator

import tensorflow as tf

from keras_xla_guard._compat import tf_internals
from keras_xla_guard._compat.tf_internals import FlatCall
from keras_xla_guard._diagnose.target import device_type
from keras_xla_guard._graph.cut import cut_out
from keras_xla_guard._graph.emit import Function, launcher
from keras_xla_guard._graph.ir import Node, Value, written_handles
from keras_xla_guard._partition.plan import RegionPlan
from keras_xla_guard._rewrite.checks import write_after_checks
from keras_xla_guard._rewrite.lower import lower
from keras_xla_guard._rewrite.writes import variable_dtype

_serials = itertools.count(1)
# Op determinism is one switch for the whole process.
_determinism_lock = threading.Lock()


class Region:
    def __init__(self, plan: RegionPlan, padded: Collection[Node]) -> None:
        self.plan, self.serial = plan, next(_serials)
        self.padded = [node for node in plan.walk() if node in padded]
        cutting = cut_out(plan.nodes, plan.outputs)
        self.graph, self.inputs = cutting.graph, cutting.inputs
        unrewritten = plan.nodes if plan.colour.is_relaxed else ()
        self.lowered = lower(
            self.graph, device_type(plan.colour.device), set(self.padded), unrewritten
        )
        self.xla = Function(self.lowered.graph, "region", compiled=True)
        users, written = self.graph.users(), written_handles(self.graph.nodes)
        handles = {i: Value(a) for i, a in enumerate(self.graph.args) if a.dtypes == [tf.resource]}
        # By position among the inputs.
        self.variable_dtypes = {i: variable_dtype(users[h], h) for i, h in handles.items()}
        self.written = [index for index, handle in handles.items() if handle in written]
        # The inputs whose shapes, with the constants' values, decide what XLA compiles.
        self.unsized = [
            index
            for index, value in enumerate(self.inputs)
            if index not in handles and not value.shape.is_fully_defined()
        ]

    @functools.cached_property
    def plain(self) -> Function:
        graph = self.graph.copy()
        write_after_checks(graph)
        return Function(graph, "plain", inlinable=False)

    @functools.cached_property
    def _plain_as_written(self) -> FlatCall:
        return tf_internals.function_caller(self.plain.name, len(self.graph.results), False)

    @functools.cached_property
    def launch(self) -> Function:
        return launcher(self.xla, self.lowered.graph.args, self.plan.colour.device)

    def key(self, inputs: list[tf.Tensor]) -> Hashable:
        shapes = tuple(tf_internals.shape_tuple(inputs[index]) for index in self.unsized)
        return shapes, tuple(inputs[index].numpy().tobytes() for index in self.lowered.constants)

    def run_plain(self, inputs: list[tf.Tensor], optimized: bool) -> list[tf.Tensor]:
        with tf.device(self.plan.colour.device):
            return self.plain(inputs) if optimized else self._plain_as_written(inputs)

    def compiling(self) -> contextlib.AbstractContextManager[None]:
        """The settings under which XLA takes this region."""
        return _determinism_off() if self.plan.colour.is_relaxed else contextlib.nullcontext()

    def run_compiled(self, inputs: list[tf.Tensor]) -> tuple[list[tf.Tensor], Node | None]:
        """Returns the outputs, and the op whose check failed, if one did."""
        with self.compiling():
            *outputs, _, number = self.launch([inputs[index] for index in self.lowered.used])
            failed = int(number)
        return outputs, self.lowered.checks.owners[failed - 1] if failed else None


@contextlib.contextmanager
def _determinism_off() -> Iterator[None]:
    with _determinism_lock:
        was_on = tf_internals.is_deterministic()
        try:
            tf_internals.set_deterministic(False)
            yield
        finally:
            tf_internals.set_deterministic(was_on)
