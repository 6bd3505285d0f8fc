"""Drops the outputs and operands of branches that nothing uses.

A branch with a gradient returns every one of its intermediates, needed or not.
"""

from __future__ import annotations

from keras_xla_guard._graph.ir import BRANCHES, Graph, Node, Value


def prune_branches(graph: Graph) -> None:
    used = set(graph.results)
    needed = {value.node for value in used}
    moved: dict[Value, Value] = {}
    for node in reversed(graph.nodes):
        if node not in needed and not node.has_effect:
            continue
        if node.op in BRANCHES:
            moved.update(_keep_outputs(node, [v.port for v in node.outputs if v in used]))
        for body in node.bodies:
            prune_branches(body)
        if node.op in BRANCHES:
            _drop_unused_operands(node)
        used.update(node.inputs)
        needed.update(node.predecessors)
    for node in graph.nodes:
        node.inputs = [moved.get(value, value) for value in node.inputs]
    graph.results = [moved.get(value, value) for value in graph.results]
    graph.tidy()


def _keep_outputs(branch: Node, ports: list[int]) -> dict[Value, Value]:
    branch.dtypes = [branch.dtypes[port] for port in ports]
    branch.shapes = [branch.shapes[port] for port in ports]
    for body in branch.bodies:
        body.results = [body.results[port] for port in ports]
    return {Value(branch, old): Value(branch, new) for new, old in enumerate(ports)}


def _drop_unused_operands(branch: Node) -> None:
    used = {value for body in branch.bodies for value in [*body.users(), *body.results]}
    kept = [
        index
        for index in range(len(branch.operands))
        if any(Value(body.args[index]) in used for body in branch.bodies)
    ]
    branch.inputs[1:] = [branch.operands[index] for index in kept]
    for body in branch.bodies:
        body.args = [body.args[index] for index in kept]
