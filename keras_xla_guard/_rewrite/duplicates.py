"""Merges ops that compute the same value.

XLA would do so too, but TensorFlow first spends time on each op. An optimizer repeats
its scalar arithmetic for every variable, and every use of a rule brings its own constants.
"""

from __future__ import annotations

from collections.abc import Hashable

import tensorflow as tf

from keras_xla_guard._graph.ir import Graph, Node, Value
from keras_xla_guard._rewrite.context import Context


def merge_duplicates(graph: Graph, context: Context) -> None:
    for inner in graph.graphs():
        first: dict[Hashable, Node] = {}
        twins: dict[Node, Node] = {}

        def twin(value: Value, twins: dict[Node, Node] = twins) -> Value:
            return Value(twins.get(value.node, value.node), value.port)

        for node in inner.nodes:
            node.rewire(twin)
            node.controls = list(dict.fromkeys(twins.get(each, each) for each in node.controls))
            if _can_merge(node) and (earlier := first.setdefault(_key(node), node)) is not node:
                twins[node] = earlier
        inner.nodes = [node for node in inner.nodes if node not in twins]
        inner.results = [twin(value) for value in inner.results]


def _can_merge(node: Node) -> bool:
    """Two reads of a variable that wait for the same ops have no write between them."""
    if node.bodies or tf.variant in node.dtypes:
        return False
    return node.op == "ReadVariableOp" or not node.is_stateful


def _key(node: Node) -> Hashable:
    attrs = frozenset((name, attr.SerializeToString()) for name, attr in node.attrs.items())
    return node.op, tuple(node.dependencies), frozenset(node.controls), attrs
