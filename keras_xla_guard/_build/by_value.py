"""Makes a graph take the contents of its variables, and return the new contents.

XLA does the same itself, but only for a device that is present.
"""

from __future__ import annotations

from collections.abc import Mapping

import tensorflow as tf

from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.ir import LOOPS, Graph, Node, Value, written_handles

_UPDATES = {"AssignAddVariableOp": "AddV2", "AssignSubVariableOp": "Sub"}
_SCATTERS = {
    f"ResourceScatter{form}{kind}": f"TensorScatter{kind}"
    for form in ("", "Nd")
    for kind in ("Update", "Add", "Sub", "Max", "Min")
}


def by_value(graph: Graph, dtypes: Mapping[int, tf.DType]) -> Graph:
    """`dtypes` has the type of each variable, by its position among the arguments."""
    graph = graph.copy()
    written = _written(graph)
    contents = _convert(graph, dtypes)
    graph.results += [contents[index] for index in written]
    return graph


def _written(graph: Graph) -> list[int]:
    handles = written_handles(graph.nodes)
    return [index for index, arg in enumerate(graph.args) if Value(arg) in handles]


def _convert(graph: Graph, dtypes: Mapping[int, tf.DType]) -> dict[int, Value]:
    """Changes `graph` in place, and returns what each variable holds at its end."""
    handles = {index: Value(graph.args[index]) for index in dtypes}
    for index, dtype in dtypes.items():
        graph.args[index].dtypes = [dtype]
    contents = {handle: handle for handle in handles.values()}
    replacements: dict[Value, Value] = {}
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        # The order of the nodes becomes a flow of data, so the control edges can go.
        node.controls = []
        if contents.keys().isdisjoint(node.inputs):
            graph.nodes.append(node)
        elif node.bodies:
            _thread_through(node, contents)
            graph.nodes.append(node)
        else:
            node.inputs = [replacements.get(value, value) for value in node.inputs]
            result = _access(Builder(graph.nodes, node), node, contents[node.inputs[0]])
            if node.dtypes:
                replacements[Value(node)] = result
            else:
                contents[node.inputs[0]] = result
    graph.redirect(replacements)
    return {index: contents[handle] for index, handle in handles.items()}


def _thread_through(node: Node, contents: dict[Value, Value]) -> None:
    handles = {index: value for index, value in enumerate(node.operands) if value in contents}
    dtypes = {index: handle.dtype for index, handle in handles.items()}
    written = sorted({index for body in node.bodies for index in _written(body)})
    ends = [_convert(body, dtypes) for body in node.bodies]
    node.inputs = [contents.get(value, value) for value in node.inputs]
    if node.op in LOOPS:
        for index, dtype in dtypes.items():
            node.bodies[1].results[index] = ends[1][index]
            node.dtypes[index], node.shapes[index] = dtype, handles[index].shape
        contents.update({handles[index]: Value(node, index) for index in written})
        return
    for index in written:
        for body, end in zip(node.bodies, ends, strict=True):
            body.results.append(end[index])
        node.dtypes.append(dtypes[index])
        node.shapes.append(handles[index].shape)
        contents[handles[index]] = node.outputs[-1]


def _access(builder: Builder, node: Node, content: Value) -> Value:
    """What `node` returns or, if it returns nothing, what it leaves in its variable."""
    op, given = node.op, node.inputs[1:]
    if op in ("ReadVariableOp", "AssignVariableOp"):
        return builder.value("Identity", given[0] if given else content)
    if op in _UPDATES:
        return builder.value(_UPDATES[op], content, *given)
    if op == "VariableShape":
        return builder.value("Shape", content, out_type=node.dtypes[0])
    if op == "VarIsInitializedOp":
        return builder.constant(True)
    if op == "ResourceGatherNd":
        return builder.value("GatherNd", content, *given)
    if op == "ResourceGather":
        axis = node.attrs["batch_dims"].i
        return builder.value("GatherV2", content, *given, builder.constant(axis), batch_dims=axis)
    if op in _SCATTERS:
        indices, updates = given
        if "Nd" not in op:
            indices = builder.value("ExpandDims", indices, builder.constant(-1))
        return builder.value(_SCATTERS[op], content, indices, updates)
    raise ValueError(f"{op} can be lowered only for the device that holds its variable.")
