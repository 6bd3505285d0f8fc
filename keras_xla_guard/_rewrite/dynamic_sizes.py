"""Keeps XLA from giving a branch's result a dynamic size, which it would go on to get wrong."""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._compat import xla_ops
from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.ir import BRANCHES, Graph
from keras_xla_guard._rewrite.context import Context
from keras_xla_guard._rewrite.templates import require, splice


def refuse_dynamic_sizes(graph: Graph, context: Context) -> None:
    """Branches whose results differ in size then fail to compile, and TensorFlow runs them."""
    for inner in list(graph.graphs()):
        branches = [node for node in inner.nodes if node.op in BRANCHES]
        for value in (value for node in branches for value in node.outputs):
            if value.dtype != tf.variant and not value.shape.is_fully_defined():
                splice(Builder(inner.nodes, value.node), _require_a_fixed_size, [value])
        if branches:
            inner.tidy()


def _require_a_fixed_size(x: tf.Tensor) -> None:
    # Padding is one of the few amounts that XLA takes only as a constant.
    padded = xla_ops.pad(tf.zeros([0, 1]), 0.0, [0, tf.size(x)], [0, 0], [0, 0])
    require(tf.size(padded) >= 0)
