"""Makes a user's control dependencies hold inside XLA, which drops them.

They are how a script keeps one chunk's temporaries from living beside the next one's.
"""

from __future__ import annotations

from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.effects import orders_arithmetic
from keras_xla_guard._graph.ir import Graph, Value
from keras_xla_guard._graph.knowledge import Knowledge
from keras_xla_guard._rewrite.context import Context


def keep_users_order(graph: Graph, context: Context) -> None:
    waiting = [
        (inner, node, earlier)
        for inner in graph.graphs()
        for node in inner.nodes
        if (earlier := [Value(each) for each in node.controls if orders_arithmetic(each, node)])
    ]
    knowledge = Knowledge(graph, context.constants) if waiting else ()
    for inner, node, earlier in waiting:
        if node.inputs[0] not in knowledge:
            builder = Builder(inner.nodes, node)
            node.inputs[0] = _after(builder, node.inputs[0], earlier)
    for inner in {each for each, _, _ in waiting}:
        inner.tidy()


def _after(builder: Builder, value: Value, earlier: list[Value]) -> Value:
    """`value`, under a condition that always holds, and that XLA has to read off `earlier`."""
    holds = builder.value("XlaOptimizationBarrier", [builder.constant(True)])
    for each in earlier:
        axes = builder.value(
            "Range", builder.constant(0), builder.value("Rank", each), builder.constant(1)
        )
        holds = builder.value(
            "LogicalOr", holds, builder.value("All", builder.value("IsNan", each), axes)
        )
    return builder.value("SelectV2", holds, value, builder.constant(0, value.dtype))
