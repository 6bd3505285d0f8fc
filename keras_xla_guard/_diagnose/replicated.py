"""Finds the ops with which every worker of a cluster updates its copy of the variables.

Collectives give all workers the same bits, and nothing else ever brings the copies together. So
whatever else a write depends on has to round alike on all of them, whether or not each can compile.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable

import tensorflow as tf

from keras_xla_guard._graph import op_types
from keras_xla_guard._graph.ir import ARGUMENT, LOOPS, Graph, Node, Value, ancestors

_SHAPE_OPS = frozenset({"Shape", "ShapeN", "Size", "Rank"})


def replicated_update(graph: Graph) -> set[Node]:
    """All that leads to a write, back to the collectives and to the work that feeds them."""
    flow = _Flow(graph)
    nodes = [node for node in graph.walk() if not node.bodies]
    collectives = [node for node in nodes if op_types.is_collective(node.op)]
    feeding = flow.before(value for node in collectives for value in node.inputs)
    # A scalar argument may be a setting that all workers share, such as a learning rate.
    batches = [arg for arg in graph.args if arg.dtypes != [tf.resource] and arg.shapes[0].rank != 0]
    batches += [node for node in nodes if op_types.is_pipeline(node.op)]
    own_work = feeding & flow.after(value for node in batches for value in node.outputs)

    writes = [node for node in nodes if op_types.writes_a_variable(node.op)]
    needed = [value for node in writes for value in node.inputs + flow.conditions[node]]
    update = set(writes)
    for value in flow.before(needed, stop_at=own_work) - own_work:
        node = value.node
        is_an_op = not node.bodies and node.op not in (ARGUMENT, "Const")
        if is_an_op and node.op not in _SHAPE_OPS and (value not in feeding or _may_round(node)):
            update.add(node)
    return update


def _may_round(node: Node) -> bool:
    dtypes = node.dtypes + [value.dtype for value in node.inputs]
    return any(dtype.is_floating or dtype.is_complex for dtype in dtypes)


class _Flow:
    """Whose contents each value is computed from, through loops and branches.

    It ends at collectives, and at ops that take only a shape.
    """

    def __init__(self, graph: Graph) -> None:
        self._sources: dict[Value, list[Value]] = collections.defaultdict(list)
        # What decides whether a node runs, and how often.
        self.conditions: dict[Node, list[Value]] = {}
        self._visit(graph, [])

    def _visit(self, graph: Graph, conditions: list[Value]) -> None:
        for node in graph.nodes:
            self.conditions[node] = conditions
            if node.bodies:
                self._visit_bodies(node, conditions)
            elif not op_types.is_collective(node.op) and node.op not in _SHAPE_OPS:
                for output in node.outputs:
                    self._sources[output] += node.inputs

    def _visit_bodies(self, node: Node, outer: list[Value]) -> None:
        if node.op in LOOPS:
            condition, given = node.bodies[0].results[0], [node.inputs, node.bodies[1].results]
            returned = given
        else:
            condition, given = node.inputs[0], [node.operands]
            returned = [body.results for body in node.bodies]
        for body in node.bodies:
            for arg, *sources in zip(body.args, *given, strict=True):
                self._sources[Value(arg)] += sources
            self._visit(body, [*outer, condition])
        for output, *sources in zip(node.outputs, *returned, strict=True):
            self._sources[output] += [*sources, condition]

    def before(self, values: Iterable[Value], stop_at: set[Value] | None = None) -> set[Value]:
        ends = stop_at or set()
        return set(ancestors(values, lambda value: () if value in ends else self._sources[value]))

    def after(self, values: Iterable[Value]) -> set[Value]:
        users = collections.defaultdict(list)
        for value, sources in self._sources.items():
            for source in sources:
                users[source].append(value)
        return set(ancestors(values, users.__getitem__))
