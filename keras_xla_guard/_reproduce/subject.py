"""The small graph that a reproducer runs, plain and in XLA."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xla_guard._diagnose.constants import named_constant_inputs
from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.evaluate import static_value
from keras_xla_guard._graph.ir import Graph, Node, Value, argument, written_handles
from keras_xla_guard._graph.variables import variable_dtypes


@dataclasses.dataclass(frozen=True)
class Subject:
    plain: Graph
    # The same, unless one of the guard's rules stands in for an op.
    for_xla: Graph
    rule: str
    # The values of the step that the arguments stand for.
    inputs: list[Value]
    # The type of each argument, or of its contents if it is a variable.
    dtypes: list[tf.DType]
    written: list[int]

    @classmethod
    def of(cls, nodes: Sequence[Node], seen: Mapping[Value, Any]) -> Subject:
        nodes = _with_their_lists(nodes)
        plain, inputs = _graph(nodes, seen, rewrites=False)
        rules = [n.rewrite.rule for n in nodes if n.rewrite and not n.sizes]
        for_xla = _graph(nodes, seen, rewrites=True)[0] if rules else plain
        held, written = variable_dtypes(plain), written_handles(plain.nodes)
        dtypes = [
            held[place] or tf.float32 if place in held else value.dtype
            for place, value in enumerate(inputs)
        ]
        places = [place for place in held if Value(plain.args[place]) in written]
        return cls(plain, for_xla, ", ".join(dict.fromkeys(rules)), inputs, dtypes, places)


def _with_their_lists(nodes: Sequence[Node]) -> list[Node]:
    """A tensor list cannot be an input, so the ops that make it come along."""
    found: dict[Node, None] = {}

    def add(node: Node) -> None:
        for value in node.inputs:
            if value.dtype == tf.variant and value.node.inputs and value.node not in found:
                add(value.node)
        found[node] = None

    for node in nodes:
        add(node)
    return list(found)


def _graph(
    nodes: Sequence[Node], seen: Mapping[Value, Any], rewrites: bool
) -> tuple[Graph, list[Value]]:
    graph, inputs, values = Graph([], [], []), [], dict[Value, Value]()
    builder = Builder(graph.nodes)
    for node in nodes:
        for value in [value for value in dict.fromkeys(node.inputs) if value not in values]:
            content = _fixed_content(value, node, seen)
            if content is None:
                inputs.append(value)
                graph.args.append(argument(value.dtype))
            is_argument = content is None
            values[value] = (
                Value(graph.args[-1]) if is_argument else builder.constant(content, value.dtype)
            )
        operands = [values[value] for value in node.inputs]
        if rewrites and node.rewrite and not node.sizes:
            outputs = builder.inline(node.rewrite.graph, operands)
        else:
            outputs = builder.add(node.copy(operands, [])).outputs
        values.update(zip(node.outputs, outputs, strict=True))
    graph.results = [
        values[v] for v in nodes[-1].outputs if v.dtype not in (tf.variant, tf.resource)
    ]
    for node in graph.walk():
        node.device = ""
    graph.tidy(keep=lambda node: node.has_effect and node.op != "Assert")
    return graph, inputs


def _fixed_content(value: Value, user: Node, seen: Mapping[Value, Any]) -> Any:
    """Sizes, axes and single constants are part of the op. Anything else may be the user's data."""
    is_size = value in named_constant_inputs(user) and value.dtype.is_integer
    content = static_value(value)
    if content is None and is_size and isinstance(seen.get(value), np.ndarray | np.generic):
        return seen[value]
    is_fixed = content is not None and value.dtype != tf.string and (is_size or content.size == 1)
    return content if is_fixed else None
