"""A speed pass: one matrix product for the gradient of a kernel that every iteration shares.

The gradient of a recurrent layer makes a product as large as the kernel for each time step, from
only a batch's few rows, and sums them. This saves those rows, and multiplies them after the loop.
"""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.ir import LOOPS, Graph, Node, Value, pass_into
from keras_xla_guard._rewrite.context import Context
from keras_xla_guard._rewrite.summed_products import over_all_rows
from keras_xla_guard._rewrite.templates import splice

# Rows are saved if their product is this many times their size. Other products are efficient as
# they are, and saving their rows was measured to cost more time than it gained.
_LEAST_SIZE_RATIO = 2


class _Term(NamedTuple):
    # The loop variable that holds the sum.
    variable: int
    product: Node


def products_summed_by(loop: Node) -> list[_Term]:
    if loop.op not in LOOPS or not loop.origin.is_gradient or _most_iterations(loop) is None:
        return []
    return [
        _Term(index, term.node)
        for index in _running_sums(loop)
        for term in loop.bodies[1].results[index].node.inputs
        if term.node.op == "MatMul"
        and term.node.attrs["transpose_a"].b
        and not term.node.attrs["transpose_b"].b
        and term.dtype.is_floating
    ]


def _running_sums(loop: Node) -> list[int]:
    """The loop variables that each iteration adds to, and that nothing in the loop looks at."""
    condition, body = loop.bodies
    users = {**condition.users(), **body.users()}
    return [
        index
        for index, (arg, total) in enumerate(zip(body.args, body.results, strict=True))
        if total.node.op == "AddN"
        and users.get(Value(arg)) == [total.node]
        and users.keys().isdisjoint([total, Value(condition.args[index])])
        and (body.results.count(total), body.results.count(Value(arg))) == (1, 0)
    ]


def _most_iterations(loop: Node) -> Value | None:
    """A gradient's loop makes no more iterations than its forward loop had room to save."""
    for saved, left in zip(loop.inputs, loop.bodies[1].results, strict=True):
        if left.node.op == "TensorListPopBack" and saved.node.op in LOOPS:
            stack = saved.node.inputs[saved.port].node
            if stack.op == "EmptyTensorList" and stack.sizes:
                return stack.sizes[0]
    return None


def multiply_after_loops(graph: Graph, context: Context) -> None:
    for outer in list(graph.graphs()):
        # An LSTM's two kernels have the same gradient as a factor, which is saved once.
        groups: dict[tuple[Node, Value], list[_Term]] = {}
        for loop in outer.nodes:
            for term in products_summed_by(loop):
                groups.setdefault((loop, term.product.inputs[1]), []).append(term)
                context.sped_up.append((term.product.source, "products-merged"))
        for (loop, gradient), terms in groups.items():
            _move_out(outer, loop, gradient, terms)
        if groups:
            outer.tidy()


def _move_out(outer: Graph, loop: Node, gradient: Value, terms: list[_Term]) -> None:
    body, owner, rule = loop.bodies[1], terms[0].product, multiply_after_loops.__name__
    inside, ahead = Builder(body.nodes, owner, rule=rule), Builder(outer.nodes, owner, rule=rule)

    def saved(rows: Value) -> Value:
        operands = ahead.constant(-1), _most_iterations(loop)
        empty = ahead.value("EmptyTensorList", *operands, element_dtype=rows.dtype)
        stack = pass_into(loop, empty)[1]
        body.results[-1] = inside.value("TensorListPushBack", stack, rows)
        return loop.outputs[-1]

    parts = splice(inside, _split_rows, [gradient, *(each.product.inputs[0] for each in terms)])
    gradients = saved(parts[0])
    for (index, product), rows, rest in zip(terms, parts[1::2], parts[2::2], strict=True):
        added = body.results[index].node.inputs
        added[added.index(Value(product))] = rest
        total, behind = Value(loop, index), Builder([], product, rule=rule)
        (whole,) = splice(behind, _with_saved_rows, [total, saved(rows), gradients])
        outer.redirect({total: whole})
        outer.nodes += behind.nodes
    body.tidy()


def _split_rows(gradient: tf.Tensor, *inputs: tf.Tensor) -> list[tf.Tensor]:
    """The gradient's rows to save. Then for each input its rows to save, and the others' product.

    It saves all rows or none, by sizes that XLA knows as it compiles.
    """
    rows, outputs = tf.shape(gradient)[0], tf.shape(gradient)[1]
    width = tf.add_n([tf.shape(x)[1] for x in inputs])
    most = width * outputs // tf.maximum(_LEAST_SIZE_RATIO * (width + outputs), 1)
    saved = tf.where(rows <= most, rows, 0)
    parts = [gradient[:saved]]
    for x in inputs:
        parts += [x[:saved], tf.matmul(x[saved:], gradient[saved:], transpose_a=True)]
    return parts


def _with_saved_rows(total: tf.Tensor, *stacks: tf.Tensor) -> tf.Tensor:
    """XLA's stack holds zeros for the iterations that the loop did not make."""
    x, gradient = (
        tf.raw_ops.TensorListStack(input_handle=each, element_shape=-1, element_dtype=total.dtype)
        for each in stacks
    )
    return total + over_all_rows(x, gradient)
