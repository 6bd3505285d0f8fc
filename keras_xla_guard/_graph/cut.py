"""Cuts some nodes out of a graph, as a function of their own."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from keras_xla_guard._graph.ir import Graph, Node, Value, argument


@dataclasses.dataclass(frozen=True)
class Cutting:
    graph: Graph
    # The values of the outer graph that the arguments and the results stand for.
    inputs: list[Value]
    outputs: list[Value]


def cut_out(nodes: Sequence[Node], outputs: Sequence[Value]) -> Cutting:
    """Copy `nodes`. The constants that they use are copied too, so XLA can fold them."""
    values: dict[Value, Value] = {}
    copies: dict[Node, Node] = {}
    graph, inputs = Graph([], [], []), []

    def inside(value: Value) -> Value:
        if value not in values:
            if value.node.op == "Const":
                add(value.node)
            else:
                inputs.append(value)
                graph.args.append(argument(value.dtype, value.shape))
                values[value] = Value(graph.args[-1])
        return values[value]

    def add(node: Node) -> None:
        controls = [copies[other] for other in node.controls if other in copies]
        copies[node] = node.moved(inside, controls)
        graph.nodes.append(copies[node])
        values.update(zip(node.outputs, copies[node].outputs, strict=True))

    for node in nodes:
        add(node)
    graph.results = [inside(value) for value in outputs]
    return Cutting(graph, inputs, list(outputs))


def cut_out_plain(node: Node) -> Cutting:
    """One op, taking only what its plain kernel does."""
    plain = node.copy(node.inputs, [])
    return cut_out([plain], plain.outputs)
