"""Gives each variable that a region writes its final value: the old one, if a check has failed."""

from __future__ import annotations

from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.ir import Graph, Node, Value, ancestors, written_handles
from keras_xla_guard._graph.variables import variable_dtype
from keras_xla_guard._rewrite.context import Context

# Copying a smaller variable costs less than one more kernel does.
_LARGE_VARIABLE = 1 << 14


def settle_variables(graph: Graph, context: Context) -> None:
    passed, device_type = context.passed, context.requirements.device_type
    builder, users, written = Builder(graph.nodes), graph.users(), written_handles(graph.nodes)
    checked = set(ancestors([passed.node])) if passed else set()
    for handle in (Value(arg) for arg in graph.args if Value(arg) in written):
        dtype, earlier, readers = variable_dtype(users[handle], handle), users[handle], []
        if device_type == "CPU" and (handle.shape.num_elements() or 0) >= _LARGE_VARIABLE:
            readers = [node for node in _last_readers(earlier) if node not in checked]
            earlier = [node for node in earlier if node not in readers]
        if passed is None and not readers:
            continue
        value = builder.value("ReadVariableOp", handle, dtype=dtype, after=earlier)
        if passed is not None:
            before = builder.value("ReadVariableOp", handle, dtype=dtype)
            for node in earlier:
                node.controls = [*node.controls, before.node]
            value = builder.value("SelectV2", passed, value, before)
        if readers:
            # Or XLA redoes the update for each reader, from a copy of the old value, as it would
            # for Adam's moments.
            value = builder.value("XlaOptimizationBarrier", [value])
        settled = builder.node("AssignVariableOp", handle, value)
        for node in readers:
            node.controls = [*node.controls, settled]


def _last_readers(users: list[Node]) -> list[Node]:
    """The reads that wait for a variable's only write, if nothing else can come after it."""
    writers = [node for node in users if node.op != "ReadVariableOp"]
    if len(writers) != 1:
        return []
    readers = [node for node in users if writers[0] in node.controls]
    return readers if users[users.index(writers[0]) + 1 :] == readers else []
