"""Gives each variable that a region writes its final value: the old one, if a check has failed."""

from __future__ import annotations

import collections

import tensorflow as tf

from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.ir import (
    BRANCHES,
    Graph,
    Node,
    Value,
    ancestors,
    pass_into,
    written_handles,
)
from keras_xla_guard._graph.variables import variable_dtype
from keras_xla_guard._rewrite.context import Context
from keras_xla_guard._rewrite.templates import splice

# Copying a smaller variable costs less than one more kernel does.
_LARGE_VARIABLE = 1 << 14
# An optimizer's three for one weight share their kernel anyway.
_MANY_VECTORS = 8


def settle_variables(graph: Graph, context: Context) -> None:
    handles = [Value(arg) for arg in graph.args]
    _Settler(graph, context.passed, context.requirements.device_type).settle(handles)


class _Settler:
    def __init__(self, graph: Graph, passed: Value | None, device_type: str) -> None:
        self._graph, self._passed, self._device_type = graph, passed, device_type
        self._builder, self._users = Builder(graph.nodes), graph.users()
        # The flag depends on these, so they cannot wait for it.
        self._checked = set(ancestors([passed.node])) if passed else set()
        self._vectors = collections.Counter[tuple[int, ...]]()
        self._spread_flags: dict[tuple[int, ...], Value] = {}

    def settle(self, handles: list[Value]) -> None:
        writers: dict[Value, list[Node]] = {}
        for node in self._graph.nodes:
            for handle in written_handles([node]):
                writers.setdefault(handle, []).append(node)
        self._vectors.update(tuple(each.shape) for each in writers if each.shape.rank == 1)
        in_branches: dict[Node, list[Value]] = {}
        for handle in filter(writers.get, handles):
            first, *others = writers[handle]
            if self._passed is None:
                self._select(handle)
            elif all(node.op.startswith("ResourceScatter") for node in writers[handle]):
                self._hold_rows_back(handle, writers[handle], self._passed)
            elif first.op in BRANCHES and not others and first not in self._checked:
                in_branches.setdefault(first, []).append(handle)
            else:
                self._select(handle)
        for branch, own in in_branches.items():
            # Only there can the choice share a kernel with the update.
            assert self._passed is not None
            places = [branch.operands.index(handle) for handle in own]
            for body, passed in zip(branch.bodies, pass_into(branch, self._passed), strict=True):
                _Settler(body, passed, self._device_type).settle(
                    [Value(body.args[i]) for i in places]
                )
                body.tidy()

    def _select(self, handle: Value) -> None:
        builder, passed, earlier, readers = self._builder, self._passed, self._users[handle], []
        dtype = variable_dtype(earlier, handle)
        if self._device_type == "CPU" and (handle.shape.num_elements() or 0) >= _LARGE_VARIABLE:
            readers = [node for node in _last_readers(earlier) if node not in self._checked]
            earlier = [node for node in earlier if node not in readers]
        if passed is None and not readers:
            return
        value = builder.value("ReadVariableOp", handle, dtype=dtype, after=earlier)
        if passed is not None:
            before = builder.value("ReadVariableOp", handle, dtype=dtype)
            for node in earlier:
                node.controls = [*node.controls, before.node]
            value = builder.value("SelectV2", self._spread(passed, handle), value, before)
        if readers:
            # Or XLA redoes the update for each reader, from a copy of the old value, as it would
            # for Adam's moments.
            value = builder.value("XlaOptimizationBarrier", [value])
        settled = builder.node("AssignVariableOp", handle, value)
        for node in readers:
            node.controls = [*node.controls, settled]

    def _spread(self, passed: Value, handle: Value) -> Value:
        """A GPU merges kernels that read the same tensor. Those of all the small vectors of one
        shape, such as moving averages, become one if each reads the flag as such a vector.
        """
        shape = tuple(handle.shape) if handle.shape.rank == 1 else ()
        is_small = 1 < (handle.shape.num_elements() or 0) < _LARGE_VARIABLE
        if self._device_type == "CPU" or not is_small or self._vectors[shape] < _MANY_VECTORS:
            return passed
        if shape not in self._spread_flags:
            spread = self._builder.value("BroadcastTo", passed, self._builder.constant(shape))
            self._spread_flags[shape] = self._builder.value("XlaOptimizationBarrier", [spread])
        return self._spread_flags[shape]

    def _hold_rows_back(self, handle: Value, scatters: list[Node], passed: Value) -> None:
        """A choice between two tables would copy one. XLA drops rows whose index is out of range.

        A scatter that the flag depends on cannot be dropped, so its old rows are put back.
        """
        builder, last = self._builder, self._users[handle]
        dtype = variable_dtype(last, handle)
        for node in reversed(scatters):
            indices, kind = node.inputs[1], "Nd" if "Nd" in node.op else ""
            if node not in self._checked:
                (node.inputs[1],) = splice(builder, _out_of_range_unless, [passed, indices])
                continue
            table = builder.value("ReadVariableOp", handle, dtype=dtype, after=node.controls)
            old = builder.value("GatherNd" if kind else "Gather", table, indices)
            node.controls = [*node.controls, table.node]
            failed = builder.value("LogicalNot", passed)
            (indices,) = splice(builder, _out_of_range_unless, [failed, indices])
            last = [builder.node(f"ResourceScatter{kind}Update", handle, indices, old, after=last)]


def _out_of_range_unless(condition: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    return tf.where(condition, indices, tf.constant(indices.dtype.max, indices.dtype))


def _last_readers(users: list[Node]) -> list[Node]:
    """The reads that wait for a variable's only write, if nothing else can come after it."""
    writers = [node for node in users if node.op != "ReadVariableOp"]
    if len(writers) != 1:
        return []
    readers = [node for node in users if writers[0] in node.controls]
    return readers if users[users.index(writers[0]) + 1 :] == readers else []
