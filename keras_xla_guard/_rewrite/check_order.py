"""Control edges that let a check fail before anything relies on it."""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.ir import Graph, Node, within, written_handles
from keras_xla_guard._graph.knowledge import MEASURES, Knowledge
from keras_xla_guard._graph.op_types import PYTHON_CALLS
from keras_xla_guard._rewrite.loop_bounds import may_run_on


def write_after_checks(graph: Graph) -> None:
    """In a plain graph, let no update from the data land while an earlier check may still fail.

    A counter is left alone: in the user's plain step it advances long before any check runs.
    """
    from_data = {arg for arg in graph.args if arg.dtypes != [tf.resource]}
    builder = Builder([])
    checks: list[Node] = []
    for node in graph.nodes:
        if node.op not in MEASURES and not from_data.isdisjoint(node.predecessors):
            from_data.add(node)
        if checks and node in from_data and written_handles([node]):
            if len(checks) > 1:
                checks = [builder.node("NoOp", after=checks)]
            node.controls = [*node.controls, *checks]
        builder.nodes.append(node)
        if is_checked(node):
            checks.append(node)
    graph.nodes = builder.nodes


def loop_after_checks(graph: Graph, knowledge: Knowledge) -> None:
    """An error cancels a plain loop. XLA's cannot be cancelled, so it must not start."""
    checks: list[Node] = []
    for node in graph.nodes:
        if node.bodies and may_run_on(node, knowledge):
            node.controls = list(dict.fromkeys([*node.controls, *checks]))
        if is_checked(node) or any(inner.op in PYTHON_CALLS for inner in within([node])):
            checks.append(node)


def is_checked(node: Node) -> bool:
    graphs = [*node.bodies, node.rewrite.graph] if node.rewrite else node.bodies
    return node.op == "Assert" or any(is_checked(n) for each in graphs for n in each.nodes)
