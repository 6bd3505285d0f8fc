"""Has XLA round a product before something is subtracted from it, as the plain kernels do.

XLA fuses `a * a - b * b` into a multiply-add, which rounds only one of the products. For equal
`a` and `b` that leaves a tiny number of either sign where plain has exactly 0. Its root may be NaN,
and may be taken in a later region or step, when the finite check can no longer undo anything.
"""

from __future__ import annotations

from collections.abc import Mapping

import tensorflow as tf

from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.ir import Graph, Node, Value, data_ancestors
from keras_xla_guard._rewrite.context import Context
from keras_xla_guard._rewrite.rules._opaque import opaque
from keras_xla_guard._rewrite.templates import splice

_DIFFERENCES = ("Sub", "SquaredDifference")
_PRODUCTS = ("Mul", "Square", "Pow", "SquaredDifference")
# A multiply-add reaches through these.
_SUMS = frozenset(
    "Add AddN AddV2 BroadcastTo ExpandDims Identity Neg Reshape Squeeze StopGradient Sub".split()
)


def round_cancelling_products(graph: Graph, context: Context) -> None:
    for inner in list(graph.graphs()):
        users = inner.users()
        differences = [node for node in inner.nodes if _may_cancel(node, users)]
        terms = data_ancestors(differences, lambda node: node.op in (*_SUMS, *_DIFFERENCES))
        rounded: dict[Value, Value] = {}
        for node in terms:
            if node.op in _SUMS or node.op in _DIFFERENCES:
                for value in node.inputs:
                    if value.node.op in _PRODUCTS:
                        builder = Builder(inner.nodes, value.node, rule="round_product")
                        rounded[value] = rounded.get(value) or splice(builder, opaque, [value])[0]
                node.inputs = [rounded.get(value, value) for value in node.inputs]
        if rounded:
            inner.tidy()


def _may_cancel(node: Node, users: Mapping[Value, list[Node]]) -> bool:
    if node.op not in _DIFFERENCES or node.dtypes[0] not in (tf.float32, tf.float64):
        return False
    # An optimizer has many moving averages, `v += (g * g - v) * rate`, in which nothing cancels.
    scaled = users.get(Value(node), [])
    writes = users.get(Value(scaled[0]), []) if [each.op for each in scaled] == ["Mul"] else []
    return [each.op for each in writes] != ["AssignAddVariableOp"]
