"""Registers a graph with TensorFlow's runtime, as a function."""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_xla_guard._compat import tf_internals
from keras_xla_guard._graph.attrs import encode
from keras_xla_guard._graph.builder import Builder, output_ports, own_inputs
from keras_xla_guard._graph.cut import cut_out
from keras_xla_guard._graph.ir import LOOPS, Graph, Node, Value

_serials = itertools.count()


class Function:
    """A registered function, removed from the runtime when this object goes."""

    def __init__(
        self,
        graph: Graph,
        label: str,
        *,
        compiled: bool = False,
        inlinable: bool = True,
        optimized: bool = True,
        calls: Sequence[Function] = (),
    ) -> None:
        self.compiled = compiled
        self.result_dtypes = [value.dtype for value in graph.results]
        # By emitted name, which is how an error message refers to a node.
        self.nodes: dict[str, Node] = {}
        self._calls = list(calls)
        self._registered: list[str] = []
        weakref.finalize(self, _remove, self._registered).atexit = False
        flags = [] if inlinable and not compiled else ["_noinline", "_nospecialize"]
        self.name = self._define(graph, label, flags + ["_XlaMustCompile"] * compiled)
        self._run = tf_internals.function_caller(self.name, len(graph.results), optimized)

    def __call__(self, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        return self._run(inputs)

    def call_node(self, builder: Builder, inputs: list[Value], after: Sequence[Node] = ()) -> Node:
        node = builder.node(
            "StatefulPartitionedCall",
            inputs,
            after=after,
            Tout=self.result_dtypes,
            f=self.name,
            config_proto=tf_internals.call_options()["config_proto"],
        )
        if self.compiled:
            node.set_attr("_XlaMustCompile", encode("bool", True))
        return node

    def _define(self, graph: Graph, label: str, flags: Sequence[str] = ()) -> str:
        definition = tf_internals.function_def()
        signature = definition.signature
        signature.name = f"xla_guard_{label}_{next(_serials)}"
        for flag in flags:
            definition.attr[flag].b = True
        refs: dict[Value, str] = {}
        for index, arg in enumerate(graph.args):
            name = refs[Value(arg)] = f"guard_arg_{index}"
            signature.input_arg.add(name=name, type=arg.dtypes[0].as_datatype_enum)
            if arg.dtypes[0] not in (tf.resource, tf.variant) and not self.compiled:
                shapes = definition.arg_attr[index].attr["_output_shapes"].list.shape
                shapes.append(arg.shapes[0].as_proto())
        names: dict[Node, str] = {}
        for node in graph.nodes:
            self._write(definition, node, refs, names)
        self._write_results(definition, graph, refs, names)
        tf_internals.add_function(definition)
        self._registered.append(signature.name)
        return signature.name

    def _write(
        self, definition: Any, node: Node, refs: dict[Value, str], names: dict[Node, str]
    ) -> None:
        name = node.name if node.name not in self.nodes else f"{node.name}_{next(_serials)}_"
        self.nodes[name], names[node] = node, name
        written = node
        if node.bodies:
            written = self._with_bodies(node)
        elif node.always_compiled and not self.compiled:
            written = self._compiled_alone(node)
        inputs = [refs[value] for value in own_inputs(written)]
        inputs += dict.fromkeys(f"^{names[other]}" for other in node.controls)
        device = "" if self.compiled else node.device
        proto = definition.node_def.add(name=name, op=written.op, input=inputs, device=device)
        for key, attr in written.attrs.items():
            proto.attr[key].CopyFrom(attr)
        for port, (output, place, _) in enumerate(output_ports(written.op, written.attrs)):
            refs[Value(node, port)] = f"{name}:{output}:{place}"

    def _write_results(
        self, definition: Any, graph: Graph, refs: dict[Value, str], names: dict[Node, str]
    ) -> None:
        # Results wait for all stateful nodes. That is what orders the iterations of a loop.
        # Nodes under a Switch may not run at all, so only the last of a chain is waited for.
        followed = {other for node in graph.nodes if node.op == "Const" for other in node.controls}
        last = [
            names[node]
            for node in graph.nodes
            if (node.is_stateful or node.op == "Merge") and node not in followed
        ]
        wait = ["^guard_done"] if last else []
        if last:
            definition.signature.is_stateful = True
            definition.node_def.add(name="guard_done", op="NoOp", input=[f"^{n}" for n in last])
            definition.signature.control_output.append("done")
            definition.control_ret["done"] = "guard_done"
        for index, value in enumerate(graph.results):
            name, dtype = f"guard_result_{index}", value.dtype.as_datatype_enum
            definition.signature.output_arg.add(name=f"result_{index}", type=dtype)
            if value.dtype == tf.resource:
                definition.ret[f"result_{index}"] = refs[value]
                continue
            proto = definition.node_def.add(name=name, op="Identity", input=[refs[value], *wait])
            proto.attr["T"].type = dtype
            if not self.compiled:
                proto.device = value.node.device
            definition.ret[f"result_{index}"] = f"{name}:output:0"

    def _with_bodies(self, node: Node) -> Node:
        attrs = dict(node.attrs)
        bodies = [self._define(body, "body") for body in node.bodies]
        operands = encode("list(type)", [value.dtype for value in node.operands])
        if node.op in LOOPS:
            attrs.update(T=operands, cond=encode("func", bodies[0]), body=encode("func", bodies[1]))
        else:
            attrs.update(Tin=operands, Tout=encode("list(type)", node.dtypes))
            if node.op.endswith("If"):
                attrs["then_branch"] = encode("func", bodies[0])
                attrs["else_branch"] = encode("func", bodies[1])
            else:
                attrs["branches"] = encode("list(func)", bodies)
        pairs = zip(node.dtypes, node.shapes, strict=True)
        shapes = [() if dtype in (tf.resource, tf.variant) else shape for dtype, shape in pairs]
        attrs["output_shapes"] = encode("list(shape)", shapes)
        attrs.pop("_read_only_resource_inputs", None)
        if self.compiled:
            attrs.pop("_lower_using_switch_merge", None)
            attrs["_xla_propagate_compile_time_consts"] = encode("bool", True)
        op = node.op.removeprefix("Stateless") if node.is_stateful else node.op
        return dataclasses.replace(node, op=op, attrs=attrs)

    def _compiled_alone(self, node: Node) -> Node:
        cutting = cut_out([node], node.outputs)
        self._calls.append(Function(cutting.graph, "op", compiled=True))
        return self._calls[-1].call_node(Builder([]), cutting.inputs)


def launcher(function: Function, args: Sequence[Node], device: str) -> Function:
    """Calls `function` as a node of a graph does, so that both share XLA's executables."""
    graph = Graph([arg.copy([], []) for arg in args], [], [])
    call = function.call_node(Builder(graph.nodes, device=device), [Value(a) for a in graph.args])
    graph.results = call.outputs
    return Function(graph, "launch", optimized=False, calls=[function])


def _remove(names: list[str]) -> None:
    for name in names:
        tf_internals.remove_function(name)
