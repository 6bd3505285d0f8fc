"""Stops a loop from saving, for its gradient, what is the same in every iteration.

A recurrent layer saves its weights at each time step. To plain TensorFlow that is one more
reference, but XLA makes a copy each time.
"""

from __future__ import annotations

from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.containers import Container, Containers
from keras_xla_guard._graph.cut import cut_out
from keras_xla_guard._graph.ir import (
    ARGUMENT,
    LOOPS,
    Graph,
    Node,
    Value,
    data_ancestors,
    is_invariant,
    pass_into,
    written_handles,
)
from keras_xla_guard._rewrite.context import Context
from keras_xla_guard._rewrite.saved_state import forget_element_shape


def pass_invariants_to_gradients(graph: Graph, context: Context) -> None:
    if not any(node.op == "TensorListPushBack" for node in graph.walk()):
        return
    loop_of = {n.bodies[1]: (g, n) for g in graph.graphs() for n in g.nodes if n.op in LOOPS}
    invariants = {body: _invariant_nodes(loop) for body, (_, loop) in loop_of.items()}
    edited: set[Graph] = set()
    for stack in Containers(graph):
        if not stack.is_plain_storage or (len(stack.stores), len(stack.loads)) != (1, 1):
            continue
        (item,), saver, loader = stack.items, stack.stores[0].graph, stack.loads[0].graph
        if saver not in loop_of or loader not in loop_of or not item.dtype.is_floating:
            continue
        (outer, forward), (same, backward) = loop_of[saver], loop_of[loader]
        if item.node in invariants[saver] and _links(stack, outer, forward, backward):
            _bypass(stack, outer, pass_into(backward, _ahead_of(outer, forward, item))[1])
            edited |= {outer, same, saver, loader}
    for inner in edited:
        inner.tidy()


def _invariant_nodes(loop: Node) -> set[Node]:
    body = loop.bodies[1]
    written = written_handles(node for each in loop.bodies for node in each.nodes)
    found = {
        arg
        for index, arg in enumerate(body.args)
        if is_invariant(loop, index)
        and not any(Value(each.args[index]) in written for each in loop.bodies)
    }
    for node in body.nodes:
        is_pure = node.op == "ReadVariableOp" or not (node.is_stateful or node.bodies)
        if is_pure and all(value.node in found for value in node.inputs):
            found.add(node)
    return found


def _links(stack: Container, outer: Graph, forward: Node, backward: Node) -> bool:
    """Whether the stack starts empty beside the two loops, and goes only from one to the other."""
    own = {stack.stores[0].node, stack.loads[0].node, forward, backward}
    rest = [node for node in stack.nodes if node not in own and node.op != "Identity"]
    starts_here = [node.op for node in rest] == ["EmptyTensorList"] and rest[0] in outer.nodes
    return (
        starts_here and backward is not forward and backward in outer.nodes and not stack.carriers
    )


def _ahead_of(outer: Graph, loop: Node, item: Value) -> Value:
    """`item`, computed once, from the variables as they are when the loop starts."""
    needed = data_ancestors([item.node])
    cutting = cut_out([node for node in needed if node.op != ARGUMENT], [item])
    inputs = [loop.inputs[loop.bodies[1].args.index(value.node)] for value in cutting.inputs]
    builder = Builder([])
    waited_for = [node for node in loop.predecessors if node.op != ARGUMENT]
    (value,) = builder.inline(cutting.graph, inputs, after=waited_for)
    loop.controls = [*loop.controls, *(node for node in builder.nodes if node.is_stateful)]
    outer.nodes += builder.nodes
    return value


def _bypass(stack: Container, outer: Graph, passed: Value) -> None:
    """The stack stays, so that the loops keep their signatures, but it holds only zeros."""
    (store,), (load,) = stack.stores, stack.loads
    zero = Builder(store.graph.nodes, store.node).constant(0, passed.dtype)
    store.node.inputs[store.place] = zero
    load.graph.redirect({Value(load.node, load.place): passed})
    load.node.shapes[load.place] = zero.shape
    forget_element_shape(load.graph, load.node)
    forget_element_shape(outer, next(n for n in stack.nodes if n.op == "EmptyTensorList"))
