"""Puts what loops and branches save for their gradients into a form that XLA takes.

The step is traced as plain TensorFlow, which saves sizes as data and wraps what a branch saves
in optionals. XLA needs sizes at compile time, and has no optionals.
"""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._diagnose.constants import constant_inputs, trace_demands
from keras_xla_guard._graph.attrs import encode
from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.containers import Container, Containers
from keras_xla_guard._graph.cut import cut_out
from keras_xla_guard._graph.ir import ARGUMENT, BRANCHES, Graph, Node, Value, data_ancestors
from keras_xla_guard._graph.knowledge import Knowledge
from keras_xla_guard._rewrite.context import Context
from keras_xla_guard._rewrite.templates import splice

# Lets a saved size be a small negative number, such as an axis or the -1 of a reshape.
_OFFSET = 8


def bound_stacks(graph: Graph, context: Context) -> None:
    for node in graph.walk():
        if node.op == "EmptyTensorList" and node.sizes:
            node.inputs[1], node.sizes = node.sizes[0], []


def save_sizes_as_shapes(graph: Graph, context: Context) -> None:
    """Store each size as a dimension of an empty tensor, which XLA knows at compile time."""
    knowledge = Knowledge(graph)
    needs = [(node, value) for node in graph.walk() for value in constant_inputs(node, knowledge)]
    demands = trace_demands(needs, knowledge)
    context.constants = demands.args
    graphs = {node: inner for inner in graph.graphs() for node in inner.nodes}
    edited: dict[Graph, dict[Value, Value]] = {}
    for container in demands.containers:
        shape = container.items[0].shape
        if not shape.is_fully_defined() or any(item.shape != shape for item in container.items):
            continue
        for inner, node, place in container.stores:
            builder = Builder(inner.nodes, node)
            (node.inputs[place],) = splice(builder, _as_dimensions, [node.inputs[place]])
            edited.setdefault(inner, {})
        for inner, node, port in container.loads:
            load = Builder(inner.nodes, node).add(node.copy(list(node.inputs), node.controls))
            load.shapes[port] = tf.TensorShape(None)
            builder = Builder(inner.nodes, node)
            (sizes,) = splice(builder, _from_dimensions, [Value(load, port)], tuple(shape))
            replaced = dict(zip(node.outputs, load.outputs, strict=True))
            edited.setdefault(inner, {}).update({**replaced, Value(node, port): sizes})
            forget_element_shape(inner, load)
        for node in container.nodes:
            if node.op == "EmptyTensorList":
                forget_element_shape(graphs[node], node)
                edited.setdefault(graphs[node], {})
    for inner, replacements in edited.items():
        inner.redirect(replacements)
        inner.tidy()


def _as_dimensions(sizes: tf.Tensor) -> tf.Tensor:
    dimensions = tf.concat([tf.zeros([1], sizes.dtype), tf.reshape(sizes, [-1]) + _OFFSET], 0)
    return tf.broadcast_to(tf.zeros([], sizes.dtype), dimensions)


def _from_dimensions(shape: tuple[int, ...], empty: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.shape(empty, empty.dtype)[1:] - _OFFSET, shape)


def forget_element_shape(graph: Graph, node: Node) -> None:
    place = {"EmptyTensorList": 0, "TensorListPopBack": 1}.get(node.op)
    if place is not None:
        node.inputs[place] = Builder(graph.nodes, node).constant(-1, node.inputs[place].dtype)


def unwrap_optionals(graph: Graph, context: Context) -> None:
    if not any(node.op.startswith("Optional") for node in graph.walk()):
        return
    containers = Containers(graph)
    optionals = [container for container in containers if container.is_optional]
    held = {container: _innermost_item(container, containers) for container in optionals}
    lists = [c for c in containers if not c.is_optional and c.items]
    retyped = {
        node: held[containers.of(container.items[0])].dtype
        for container in lists
        if container.items[0].dtype == tf.variant and containers.of(container.items[0]) in held
        for node in container.nodes
        if not node.bodies and "element_dtype" in node.attrs
    }
    types = {container: (item.dtype, item.shape) for container, item in held.items()}
    for container, (dtype, shape) in types.items():
        for value in container.values:
            value.node.dtypes[value.port], value.node.shapes[value.port] = dtype, shape
    for inner in graph.graphs():
        for node in list(inner.nodes):
            if node in retyped:
                node.set_attr("element_dtype", encode("type", retyped[node]))
                forget_element_shape(inner, node)
            elif node.op in ("OptionalFromValue", "OptionalGetValue", "Identity"):
                node.op, node.attrs = "Identity", {"T": encode("type", node.dtypes[0])}
            elif node.op in BRANCHES:
                _fill_in_for_other_branches(node)
        inner.tidy()


def _innermost_item(optional: Container, containers: Containers) -> Value:
    item = optional.items[0]
    if item.dtype == tf.variant and containers.of(item).is_optional:
        return _innermost_item(containers.of(item), containers)
    return item


def _fill_in_for_other_branches(branch: Node) -> None:
    """Where one branch saves a value, the others must return zeros of the same shape."""
    savers = {
        port: body
        for body in branch.bodies
        for port, value in enumerate(body.results)
        if value.node.op != "OptionalNone"
    }
    for body in branch.bodies:
        builder = Builder(body.nodes, branch)
        unsized: dict[Graph, list[int]] = {}
        for port, value in enumerate(body.results):
            if value.node.op != "OptionalNone":
                continue
            if value.shape.is_fully_defined() and value.dtype != tf.variant:
                (body.results[port],) = splice(builder, _zeros, [], tuple(value.shape), value.dtype)
            else:
                unsized.setdefault(savers[port], []).append(port)
        for saver, ports in unsized.items():
            for port, value in zip(ports, _recompute(saver, ports, body, builder), strict=True):
                body.results[port] = builder.value("ZerosLike", value)
    for body in branch.bodies:
        body.tidy()


def _zeros(shape: tuple[int, ...], dtype: tf.DType) -> tf.Tensor:
    return tf.zeros(shape, dtype)


def _recompute(saver: Graph, ports: list[int], body: Graph, builder: Builder) -> list[Value]:
    """Copy results of `saver` into `body`, without effects. XLA keeps only their shapes."""
    wanted = [saver.results[port] for port in ports]
    needed = data_ancestors(value.node for value in wanted)
    cutting = cut_out([node for node in needed if node.op != ARGUMENT], wanted)
    for inner in cutting.graph.graphs():
        for node in inner.nodes:
            node.controls = []
        inner.tidy(keep=lambda node: False)
    inputs = [Value(body.args[saver.args.index(value.node)]) for value in cutting.inputs]
    return builder.inline(cutting.graph, inputs)
