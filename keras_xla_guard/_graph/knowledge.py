"""Which values follow from constants and shapes alone, so that XLA knows them as it compiles."""

from __future__ import annotations

from collections.abc import Iterable

import tensorflow as tf

from keras_xla_guard._graph.containers import Containers
from keras_xla_guard._graph.ir import HANDLES, LOOPS, Graph, Node, Value, is_invariant
from keras_xla_guard._graph.op_types import PYTHON_CALLS

# An integer tensor of more elements than this is data, not a shape or a list of axes.
LARGEST_SIZE_VECTOR = 16
MEASURES = frozenset(
    "Shape ShapeN Size Rank VariableShape ZerosLike OnesLike TensorListLength "
    "TensorListElementShape".split()
)


class Knowledge:
    def __init__(self, graph: Graph, known_args: Iterable[Node] = ()) -> None:
        self.containers = Containers(graph)
        self._known = {Value(arg) for arg in known_args}
        # For each argument of a body that is the same in every iteration: the value outside.
        self.outer_value: dict[Value, Value] = {}
        self._visit(graph)

    def __contains__(self, value: Value) -> bool:
        return value in self._known

    def _visit(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.bodies:
                self._enter(node)
            elif node.op in MEASURES or self._may_follow(node):
                self._known.update(value for value in node.outputs if self._follows(value))

    def _may_follow(self, node: Node) -> bool:
        """A quick test that rules out most ops."""
        return not node.inputs or node.inputs[0] in self._known or node.inputs[0].dtype in HANDLES

    def _enter(self, node: Node) -> None:
        for body in node.bodies:
            for index, operand in enumerate(node.operands):
                if node.op not in LOOPS or is_invariant(node, index):
                    self.outer_value[Value(body.args[index])] = operand
                    if operand in self._known:
                        self._known.add(Value(body.args[index]))
            self._visit(body)

    def _follows(self, value: Value) -> bool:
        node = value.node
        if value.dtype in HANDLES:
            return False
        if node.op in MEASURES:
            return True
        container = self.containers.loaded_from(value)
        if container is not None:
            saved = container.is_plain_storage and value.dtype in (tf.int32, tf.int64)
            return saved and all(item in self._known for item in container.items)
        if node.op in PYTHON_CALLS or node.is_stateful:
            return False
        return all(other in self._known for other in node.inputs)
