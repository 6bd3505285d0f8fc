"""Gives a growing `TensorArray` its final size from the start, where a counted loop settles it."""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._diagnose import hazards
from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.evaluate import static_value
from keras_xla_guard._graph.ir import Graph, Node, Rewrite, Value
from keras_xla_guard._graph.knowledge import Knowledge
from keras_xla_guard._rewrite import loop_bounds
from keras_xla_guard._rewrite.templates import Operand, require, splice, template

_RULE = "reserve_final_sizes"


def reserve_final_sizes(graph: Graph, loop: Node, knowledge: Knowledge) -> bool:
    """Attaches rewrites to the arrays that `loop` fills. Returns whether there were any."""
    body, is_fixed = loop.bodies[1], False
    for write in filter(hazards.grows_an_array, body.nodes):
        array, index, _ = write.inputs
        if array.node not in body.args or index.node not in body.args:
            continue
        reserve = loop.inputs[body.args.index(array.node)].node
        counter = body.args.index(index.node)
        if reserve.op != "TensorListReserve" or loop_bounds.step_of(loop, counter) != 1:
            continue
        builder = Builder(graph.nodes, loop)
        iterations = loop_bounds.exact_iterations(loop, builder)
        if iterations is None or not _only_fills(loop, write, reserve, graph, knowledge):
            continue
        values = [reserve.inputs[1], loop.inputs[counter], iterations]
        reserve.sizes = splice(builder, _final_size, values)
        dtype = tf.as_dtype(reserve.attrs["element_dtype"].type)
        operands = tuple(Operand.of(value, static_value(value)) for value in reserve.dependencies)
        reserve.rewrite = Rewrite(_RULE, template(_reserve, operands, (dtype,)))
        write.rewrite = Rewrite(_RULE, template(_write, tuple(map(Operand.of, write.inputs))))
        is_fixed = True
    return is_fixed


def _only_fills(loop: Node, write: Node, reserve: Node, graph: Graph, knowledge: Knowledge) -> bool:
    """Whether nothing but the gradient can tell that the array had its size too early."""
    if graph.users()[Value(reserve)] != [loop]:
        return False
    users, inside = loop.bodies[1].users(), {node for body in loop.bodies for node in body.walk()}
    for node in knowledge.containers.of(Value(reserve)).nodes:
        if hazards.grows_an_array(node) and node is not write:
            return False
        if node is not write and node in inside:
            readers = {user.op for value in node.outputs for user in users.get(value, ())}
            if node.op != "Identity" and readers != {"TensorListPushBack"}:
                return False
    return True


def _final_size(size: tf.Tensor, first: tf.Tensor, iterations: tf.Tensor) -> tf.Tensor:
    return tf.maximum(size, tf.where(iterations > 0, first + iterations, 0))


def _reserve(dtype: tf.DType, shape: tf.Tensor, size: tf.Tensor, final: tf.Tensor) -> tf.Tensor:
    require(final > 0)
    return tf.raw_ops.TensorListReserve(
        element_shape=shape, num_elements=tf.maximum(final, 1), element_dtype=dtype
    )


def _write(array: tf.Tensor, index: tf.Tensor, item: tf.Tensor) -> tf.Tensor:
    require(index >= 0)
    return tf.raw_ops.TensorListSetItem(input_handle=array, index=index, item=item)
