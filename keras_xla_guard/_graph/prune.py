"""Drops the edges of a traced graph that would only tie regions together."""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._graph.ir import ARGUMENT, BRANCHES, Graph, Node, Value

_MOST_DIRECT_EDGES = 64


def bypass_no_ops(graph: Graph, keeps_every_order: bool) -> None:
    """Replace each NoOp by direct edges.

    Ops on different variables need none between them, unless something can see their order.
    """

    def resources_of(node: Node) -> list[Value | None]:
        if keeps_every_order or node.bodies:
            return []
        return [value for value in node.inputs if value.dtype == tf.resource]

    # For each NoOp, what it waits for, by resource. Ops that use none are under None.
    awaited: dict[Node, dict[Value | None, dict[Node, None]]] = {}
    for node in graph.nodes:
        direct = [c for c in node.controls if c not in awaited and c.op not in ("Const", ARGUMENT)]
        groups = [awaited[other] for other in node.controls if other in awaited]
        # Edges from many ops to many others are cheaper through the NoOp.
        is_hub = keeps_every_order and len(direct) > _MOST_DIRECT_EDGES
        if node.op == "NoOp" and not is_hub:
            merged = awaited[node] = {}
            for group in groups:
                for handle, others in group.items():
                    merged.setdefault(handle, {}).update(others)
            for other in direct:
                for handle in resources_of(other) or [None]:
                    merged.setdefault(handle, {})[other] = None
            continue
        handles = resources_of(node)
        for group in groups:
            for handle in [None, *handles] if handles else group:
                direct += group.get(handle, ())
        node.controls = list(dict.fromkeys(direct))
    graph.nodes = [node for node in graph.nodes if node not in awaited]


def prune_branches(graph: Graph) -> None:
    """A branch with a gradient returns every one of its intermediates, needed or not."""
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
