"""Reads a traced TensorFlow graph, inlining the functions that it calls."""

from __future__ import annotations

import re
from typing import Any

import tensorflow as tf

from keras_xla_guard._compat import attributes, tf_internals
from keras_xla_guard._graph import effects
from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.effects import orders_arithmetic
from keras_xla_guard._graph.ir import (
    ARGUMENT,
    BRANCHES,
    LOOPS,
    Graph,
    Node,
    Value,
    ancestors,
    argument,
    is_invariant,
)
from keras_xla_guard._graph.optionals import separate_optionals
from keras_xla_guard._graph.origin import Origin
from keras_xla_guard._graph.prune import bypass_no_ops, prune_branches
from keras_xla_guard._trace.colocation import colocate
from keras_xla_guard._trace.fetches import order_updates_around_fetches
from keras_xla_guard._trace.implementations import Selector
from keras_xla_guard._trace.layers import LayerIndex, saved_layers
from keras_xla_guard._trace.scan import CALLS, Scan, called_function, called_names, scan

_ALIASES = ("Identity", "IdentityN", "StopGradient", "PreventGradient", "Snapshot")
# Keras compiles these itself where the plain kernel is missing or wrong.
_DIFFERS_WHEN_PLAIN = re.compile(r"Conv|^Mean$|^StatelessRandom|^StatelessTruncated|^Xla")


def import_graph(
    traced: Any,
    output_count: int | None = None,
    summary: Scan | None = None,
    selector: Selector | None = None,
) -> Graph:
    """Without a `selector`, each call is to the function that it was traced with."""
    summary = summary or scan(traced)
    keeps_every_order = any(map(effects.can_observe_order, summary.op_counts))
    shapes = [_shape(tensor) for tensor in traced.inputs]
    # A replica is traced on a thread whose stack lacks the user's call. The last op never is.
    root = Origin(forward=next(reversed(traced.get_operations()), None))
    graph = _Importer(keeps_every_order, selector).function(traced, shapes, root, compiled=False)
    graph.results = graph.results[:output_count]
    if selector is not None:
        graph.tidy()
        if not selector.is_consistent(graph):
            return import_graph(traced, output_count, summary)
    for inner in graph.graphs():
        bypass_no_ops(inner, keeps_every_order)
    for tidying in (
        prune_branches,
        separate_optionals,
        prune_branches,
        order_updates_around_fetches,
    ):
        tidying(graph)
    return graph


def _shape(tensor: Any) -> tf.TensorShape:
    return tf_internals.variable_shape(tensor) if tensor.dtype == tf.resource else tensor.shape


class _Importer:
    def __init__(self, keeps_every_order: bool, selector: Selector | None) -> None:
        self._keeps_every_order, self._selector = keeps_every_order, selector
        self._layers = LayerIndex()
        self._calls_by_function: dict[str, Origin] = {}
        self._ops_read = 0

    def function(
        self, traced: Any, shapes: list[tf.TensorShape], caller: Origin, compiled: bool
    ) -> Graph:
        pairs = zip(traced.inputs, shapes, strict=True)
        args = [argument(tensor.dtype, shape, tensor.op.name) for tensor, shape in pairs]
        graph = Graph(args, [], [])
        graph.results = self._read(traced, [Value(arg) for arg in args], graph, caller, compiled)
        graph.tidy()
        return graph

    def _read(
        self,
        traced: Any,
        inputs: list[Value],
        graph: Graph,
        caller: Origin,
        compiled: bool,
        prefix: str = "",
    ) -> list[Value]:
        """Append the ops of `traced` to `graph`. A prefix means that it is being inlined."""
        operations = traced.get_operations()
        values = {tensor.name: value for tensor, value in zip(traced.inputs, inputs, strict=True)}
        # For each op, the nodes that a control edge from it has to wait for.
        finished: dict[Any, list[Node]] = {tensor.op: [] for tensor in traced.inputs}
        nodes = {tensor.op: values[tensor.name].node for tensor in traced.inputs}
        returns = {tensor.op for tensor in traced.outputs if tensor.op.type == "Identity"}
        # TensorFlow adds control edges from a set, in an order that differs from trace to trace.
        places = {op: place for place, op in enumerate(operations)}
        waits = {op: sorted(op.control_inputs, key=places.__getitem__) for op in operations}
        for op in ancestors(operations, lambda op: [t.op for t in op.inputs] + waits[op]):
            if op in finished:
                continue
            operands = [values[tensor.name] for tensor in op.inputs]
            controls = [node for other in waits[op] for node in finished[other]]
            if self._keeps_every_order:
                # TensorFlow leaves an edge out where one of the op's inputs already has it.
                dropped = (
                    t.op for t in op.inputs if t.op.type == "Const" or t.dtype == tf.resource
                )
                controls += [node for each in dropped for node in finished[each]]
            if op in returns and not (prefix and self._keeps_every_order):
                controls = _checks_among(controls) if prefix else []
            node = self._node(op, operands, controls, caller, prefix)
            outputs, finished[op] = self._place(op, node, graph, compiled)
            values.update(zip((tensor.name for tensor in op.outputs), outputs, strict=True))
            nodes[op] = node
        colocate(nodes, self._ops_read)
        self._ops_read += len(nodes)
        return [values[tensor.name] for tensor in traced.outputs]

    def _node(
        self, op: Any, inputs: list[Value], controls: list[Node], caller: Origin, prefix: str
    ) -> Node:
        layers, forward = self._layers.look_up(op)
        layers = layers or caller.layers or saved_layers(op)
        origin = Origin(op, f"{caller.path}/{op.name}", layers, forward, caller)
        attrs = {key: attr for key, attr in op.node_def.attr.items() if key not in attributes.STALE}
        dtypes = [tensor.dtype for tensor in op.outputs]
        shapes = [_shape(tensor) for tensor in op.outputs]
        device = op.device or (caller.op.device if prefix else "")
        name = prefix + op.name
        return Node(name, op.type, inputs, dtypes, shapes, attrs, controls, device, origin=origin)

    def _place(
        self, op: Any, node: Node, graph: Graph, compiled: bool
    ) -> tuple[list[Value], list[Node]]:
        """Returns the op's outputs, and the nodes after which it has finished."""
        if node.op in CALLS or tf_internals.op_def(node.op) is None:
            return self._inline(op, node, called_names(op)[0], graph, compiled)
        self._read_bodies(op, node, compiled)
        if node.op == "Const":
            # A constant is copied wherever it is used, so it can have no edges of its own.
            awaited, node.controls = node.controls, []
            graph.nodes.append(node)
            return node.outputs, awaited if self._keeps_every_order else []
        if not node.is_stateful and node.op != "NoOp" and not self._keeps_every_order:
            # Between pure ops a control edge is only a hint about memory, which floats take.
            node.controls = [c for c in node.controls if _matters(c) or orders_arithmetic(c, node)]
        if _is_alias(node):
            producers = [value.node for value in node.inputs if value.node.op != ARGUMENT]
            return node.inputs, producers + node.controls
        node.always_compiled = compiled and bool(_DIFFERS_WHEN_PLAIN.search(node.op))
        graph.nodes.append(node)
        outputs = node.outputs
        if node.op in LOOPS and node.bodies:
            outputs = [node.inputs[v.port] if is_invariant(node, v.port) else v for v in outputs]
        return outputs, [node]

    def _inline(
        self, op: Any, call: Node, name: str, graph: Graph, compiled: bool
    ) -> tuple[list[Value], list[Node]]:
        inner, outputs = Graph([], [], []), None

        def read(name: str, inputs: list[Value]) -> list[Value]:
            return self._read_call(call, name, inputs, inner, compiled)

        if self._selector is not None and not compiled:
            outputs = self._selector.swap(call, called_function(op.graph, name)[1], read)
        if outputs is None:
            outputs = read(name, call.inputs)
        for node in inner.nodes:
            node.device = node.device or call.device
        inner.results = outputs
        stateful = [node for node in inner.nodes if node.is_stateful]
        builder = Builder(graph.nodes, call)
        if call.controls:
            start = builder.node("NoOp", after=call.controls)
            for node in stateful:
                node.controls.append(start)
        graph.nodes += inner.nodes
        done = builder.node("NoOp", after=stateful + call.controls)
        return outputs[: len(op.outputs)], [done]

    def _read_call(
        self, call: Node, name: str, inputs: list[Value], graph: Graph, compiled: bool
    ) -> list[Value]:
        self._calls_by_function[name] = origin = call.origin
        traced, attrs = called_function(origin.op.graph, name)
        if attributes.FORWARD_FUNCTION in attrs:
            forward = self._calls_by_function.get(attrs[attributes.FORWARD_FUNCTION].s.decode())
            if forward is not None:
                origin.path, origin.layers = f"gradients/{forward.path}", forward.layers
        compiled |= attributes.MUST_COMPILE in attrs and attrs[attributes.MUST_COMPILE].b
        return self._read(traced, inputs, graph, origin, compiled, f"{call.name}/")

    def _read_bodies(self, op: Any, node: Node, compiled: bool) -> None:
        for name in called_names(op) if node.op in LOOPS or node.op in BRANCHES else ():
            body, _ = called_function(op.graph, name)
            shapes = [
                outer.shape if outer.dtype == tf.resource else tensor.shape
                for outer, tensor in zip(node.operands, body.inputs, strict=True)
            ]
            node.bodies.append(self.function(body, shapes, node.origin, compiled))
        if node.bodies:
            _sink_constants(node)


def _matters(control: Node) -> bool:
    return control.is_stateful or bool(control.controls) or control.op == "EnsureShape"


def _checks_among(controls: list[Node]) -> list[Node]:
    """What a nested function's results must still wait for: anything that may raise."""
    found = []
    for node in controls:
        if node.op == "NoOp":
            found += _checks_among(node.controls)
        elif node.has_effect and all(value.dtype != tf.resource for value in node.inputs):
            found.append(node)
    return found


def _is_alias(node: Node) -> bool:
    if node.op not in _ALIASES:
        return False
    if node.dtypes == [tf.resource] or node.dtypes == [tf.variant]:
        return not node.controls or node.dtypes == [tf.resource]
    return not node.controls and all(
        value.shape.is_subtype_of(shape)
        for value, shape in zip(node.inputs, node.shapes, strict=True)
    )


def _sink_constants(node: Node) -> None:
    """Copy constant operands into the bodies, where later stages can see their values."""
    is_loop = node.op in LOOPS
    sunk = [
        index
        for index, value in enumerate(node.operands)
        if value.node.op == "Const" and (not is_loop or is_invariant(node, index))
    ]
    for body in node.bodies:
        results = list(body.results)
        copies = {Value(body.args[i]): Value(node.operands[i].node.copy([], [])) for i in sunk}
        for copy in copies.values():
            copy.node.copied_from = None
        body.redirect(copies)
        if is_loop and body is node.bodies[1]:
            for index in sunk:
                body.results[index] = results[index]
        elif not is_loop:
            body.args = [arg for index, arg in enumerate(body.args) if index not in sunk]
        body.tidy()
    if not is_loop:
        node.inputs[1:] = [value for index, value in enumerate(node.operands) if index not in sunk]
