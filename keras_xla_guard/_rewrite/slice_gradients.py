"""Speed passes that keep the gradient of a loop from going over a whole sequence at each step.

Plain TensorFlow holds a list's items apart, but XLA has them in one tensor. So work on the whole
list takes a time that grows with the square of the sequence's length.
"""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._compat import xla_ops
from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.ir import LOOPS, Graph, Node, Value
from keras_xla_guard._rewrite.context import Context
from keras_xla_guard._rewrite.rules.slices import place_at_a_moving_position
from keras_xla_guard._rewrite.templates import splice


def slices_added_by(node: Node) -> list[Value]:
    """The terms of a gradient's sum that are zero outside one slice, but never all its terms."""
    if node.op != "AddN" or not node.origin.is_gradient:
        return []
    slices = [value for value in node.inputs if _is_one_item(value.node) or _is_placed(value.node)]
    return slices[1:] if len(slices) == len(node.inputs) else slices


def _is_one_item(node: Node) -> bool:
    return (
        node.op == "TensorListSetItem"
        and node.inputs[0].node.op == "TensorListReserve"
        and node.inputs[2].dtype.is_floating
    )


def _is_placed(node: Node) -> bool:
    """Plans are chosen before rules are applied, so this knows the op in both its forms."""
    rule = place_at_a_moving_position.__name__
    if node.rewrite is not None:
        return node.rewrite.rule == rule
    return node.op == "XlaDynamicUpdateSlice" and node.rule == rule


def add_slices_in_place(graph: Graph, context: Context) -> None:
    """TensorFlow puts the gradient of a read into zeros of the whole size, and adds all those."""
    for inner in graph.graphs():
        sums: dict[Value, Value] = {}
        for node in list(inner.nodes):
            if slices := slices_added_by(node):
                builder = Builder(inner.nodes, node, rule=add_slices_in_place.__name__)
                sums[Value(node)] = _sum_in_place(builder, node.inputs, slices)
                context.sped_up += [(each.node.source, "updated-in-place") for each in slices]
        if sums:
            inner.redirect(sums)
            inner.tidy()


def _sum_in_place(builder: Builder, terms: list[Value], slices: list[Value]) -> Value:
    whole = list(terms)
    for each in slices:
        whole.remove(each)
    total = builder.value("AddN", whole) if len(whole) > 1 else whole[0]
    for each in slices:
        add = _add_to_item if each.dtype == tf.variant else _add_to_block
        (total,) = splice(builder, add, [total, *each.node.inputs[1:]])
    return total


def _add_to_item(items: tf.Tensor, index: tf.Tensor, term: tf.Tensor) -> tf.Tensor:
    item = tf.raw_ops.TensorListGetItem(
        input_handle=items, index=index, element_shape=tf.shape(term), element_dtype=term.dtype
    )
    return tf.raw_ops.TensorListSetItem(input_handle=items, index=index, item=item + term)


def _add_to_block(total: tf.Tensor, term: tf.Tensor, starts: tf.Tensor) -> tf.Tensor:
    block = xla_ops.dynamic_slice(total, starts, tf.shape(term))
    return xla_ops.dynamic_update_slice(total, block + term, starts)


def items_cleared_by(loop: Node) -> list[tuple[Value, Node]]:
    """The gradient of a write reads one item of a list, and clears it: that item and that op."""
    if loop.op not in LOOPS or not loop.origin.is_gradient:
        return []
    nodes = loop.bodies[1].nodes
    items = {tuple(n.inputs[:2]): Value(n) for n in nodes if n.op == "TensorListGetItem"}
    clears = {tuple(n.inputs[:2]): n for n in nodes if n.op == "TensorListSetItem"}
    pairs = ((item, clears[place]) for place, item in items.items() if place in clears)
    return [(item, clear) for item, clear in pairs if item.dtype.is_floating]


def read_before_clearing(graph: Graph, context: Context) -> None:
    """XLA copies the whole list in each iteration, unless the clearing depends on the read."""
    for loop in list(graph.walk()):
        for item, clear in items_cleared_by(loop):
            body, builder = loop.bodies[1], Builder([], clear, rule=read_before_clearing.__name__)
            read, clear.inputs[2] = splice(builder, _in_order, [item, *clear.inputs[1:]])
            body.redirect({item: read})
            body.nodes += builder.nodes
            body.tidy()
            context.sped_up.append((clear.source, "updated-in-place"))


def _in_order(item: tf.Tensor, index: tf.Tensor, zeros: tf.Tensor) -> list[tf.Tensor]:
    item = xla_ops.barrier(item)
    # The forward write has refused a negative index, but XLA cannot know that.
    return [item, tf.where(index < 0, item, zeros)]
