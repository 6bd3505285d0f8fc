"""A speed pass: one matrix product for the gradient of a kernel that a whole batch shares.

For `x @ kernel` with a batch of matrices `x`, as in attention's projections, TensorFlow makes one
gradient for each matrix and sums them. That takes the kernel's memory once for each of them.
"""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.ir import Graph, Node
from keras_xla_guard._rewrite.context import Context
from keras_xla_guard._rewrite.templates import splice


def product_summed_by(node: Node) -> Node | None:
    """The batched product, if `node` is the op that ends such a gradient."""
    if node.op != "Reshape" or not node.origin.is_gradient or node.inputs[0].node.op != "Sum":
        return None
    product, axes = node.inputs[0].node.producers
    if product.op != "BatchMatMulV2" or axes.op != "BroadcastGradientArgs":
        return None
    # The second operand of the forward product has no batch axes, so all of them are summed.
    is_shared = node.inputs[0].node.inputs[1].port == 1 and axes.inputs[1].shape == (0,)
    is_usual = product.attrs["adj_x"].b and not product.attrs["adj_y"].b
    return product if is_shared and is_usual and node.dtypes[0].is_floating else None


def merge_summed_products(graph: Graph, context: Context) -> None:
    # Padding has put its masks between the ops.
    if context.requirements.padded:
        return
    for inner in graph.graphs():
        found = [(node, product) for node in inner.nodes if (product := product_summed_by(node))]
        for node, product in found:
            builder = Builder(inner.nodes, product, rule=merge_summed_products.__name__)
            node.inputs[0] = splice(builder, over_all_rows, product.inputs)[0]
            context.sped_up.append((product.source, "products-merged"))
        if found:
            inner.tidy()


def over_all_rows(x: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    rows = (tf.reshape(each, [-1, tf.shape(each)[-1]]) for each in (x, gradient))
    return tf.matmul(*rows, transpose_a=True)
