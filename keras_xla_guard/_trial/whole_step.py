"""Holds a whole plan to the user's own function, which also checks the guard's reading of it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import tensorflow as tf

from keras_xla_guard._build.executable import Executable
from keras_xla_guard._build.gates import Gates
from keras_xla_guard._compat import tf_internals
from keras_xla_guard._compat.tf_internals import FlatCall
from keras_xla_guard._graph import effects, op_types
from keras_xla_guard._graph.definition import define
from keras_xla_guard._graph.function import Function
from keras_xla_guard._graph.ir import Graph, Value, written_handles
from keras_xla_guard._graph.variables import large_tables, variable_dtypes
from keras_xla_guard._partition.layout import Layout
from keras_xla_guard._rewrite.prepare import Prepared
from keras_xla_guard._trial.comparison import Digest, Precision, disagreements
from keras_xla_guard._trial.copies import try_out
from keras_xla_guard._trial.reference import Reference
from keras_xla_guard._trial.snapshot import Snapshot


class MisreadStep(Exception):
    """The imported graph does not compute what the user's function does."""


@dataclasses.dataclass(frozen=True)
class PlainStep:
    """A registered function that takes the prepared graph's arguments."""

    name: str
    # Whether steps have run on it, so that Grappler's form of it costs nothing more.
    has_run: bool
    # Makes its call take and give what the graph does, if that is padded.
    adapt: Callable[[FlatCall], FlatCall] = lambda call: call
    # Whether it takes Grappler to choose the implementations that the graph has, such as cuDNN.
    needs_grappler: bool = False


def can_be_replayed(graph: Graph) -> bool:
    """Whether a run on copies of its variables is cheap, changes nothing and is repeatable."""
    if not large_tables(graph).isdisjoint(written_handles(graph.nodes)):
        return False
    leaves = [node for node in graph.walk() if not node.bodies]
    if any(node.draws_numbers or tf.resource in node.dtypes for node in leaves):
        return False
    if any(node.op in ("If", "Case") and tf.resource in node.dtypes for node in graph.walk()):
        return False
    return all(effects.is_harmless(node) or op_types.writes_a_variable(node.op) for node in leaves)


def error_on_copies(call: FlatCall, graph: Graph, inputs: list[tf.Tensor]) -> Exception | None:
    """What `call`, a form of a `graph` that can be replayed, raises for `inputs`, if anything."""
    try:
        try_out(call, inputs, _written_variables(graph))
    except (tf.errors.OpError, MemoryError) as error:
        return error
    return None


def _written_variables(graph: Graph) -> dict[int, tf.DType]:
    dtypes, written = variable_dtypes(graph), written_handles(graph.nodes)
    return {i: dtype for i, dtype in dtypes.items() if dtype and Value(graph.args[i]) in written}


class WholeStep:
    def __init__(self, prepared: Prepared, plain: PlainStep, snapshot: Snapshot) -> None:
        """Runs the plain step, and raises what that raises."""
        graph, inputs = prepared.graph, snapshot.inputs
        self._prepared, self._inputs = prepared, inputs
        self._caller = lambda optimized: plain.adapt(
            tf_internals.function_caller(
                plain.name,
                len(graph.results),
                plain.needs_grappler or (optimized and not graph.is_as_written),
            )
        )
        self._reference = Reference(
            lambda inputs, optimized: self._caller(optimized or plain.has_run)(inputs),
            graph,
            variable_dtypes(graph),
            list(_written_variables(graph)),
            constants=(),
            precision=Precision.lowest_in(graph.walk(), prepared.target.default_device),
        )
        self._expected = self._reference.digests(inputs)

    @property
    def is_finite(self) -> bool:
        return not any(digest.not_finite for digest in self._expected)

    def agrees_with(self, executable: Executable, gates: Gates) -> bool:
        """Runs the program that real steps will run. `gates` get what its regions leave behind."""
        program = executable.program
        tables = gates.handles if program.takes_tables else []
        statuses = []

        def run(inputs: list[tf.Tensor]) -> list[tf.Tensor]:
            *outputs, status = program.call(inputs + tables)
            statuses.append(int(status))
            return outputs

        actual = self.digests(run)
        if statuses[0] and executable.layout is not Layout.GATED:
            return False
        return self.matches(actual, has_run_plain=executable.layout is Layout.GATED)

    @property
    def precision(self) -> Precision:
        return self._reference.precision

    def matches(self, actual: list[Digest], has_run_plain: bool = False) -> bool:
        """Behind gates, every region `has_run_plain`. Else a chaotic loop could hide anything."""
        reference = self._reference
        if not disagreements(self._expected, actual, reference.precision):
            return True
        is_chaotic = not has_run_plain and reference.is_chaotic(self._inputs)
        return not is_chaotic and not reference.suspects(self._inputs, self._expected, actual)

    def check_import(self) -> None:
        """Without Grappler, the imported graph runs the same kernels as the user's function."""
        graph = self._prepared.graph
        imported = Function(define(graph, "plain"), optimized=False)
        try:
            expected = self.digests(self._caller(False))
        except tf.errors.OpError:
            return  # One of its ops has no kernel until Grappler has rewritten it.
        # Ahead of thresholds the import has Grappler's regrouping, and so may round otherwise.
        lenient = dataclasses.replace(self._reference, graph=graph.copy())
        for node in lenient.graph.walk():
            node.is_exact = False
        if lenient.suspects(self._inputs, expected, self.digests(imported)):
            raise MisreadStep("the guard's copy of the step gives other results than the step")

    def digests(self, call: FlatCall) -> list[Digest]:
        """Those of `call` on the snapshot, with copies of its variables."""
        return try_out(call, self._inputs, self._reference.written_dtypes)[1]
