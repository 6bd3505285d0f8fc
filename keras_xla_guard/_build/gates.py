"""Lets a step choose, without Python, between a region's XLA form and its plain one.

A gate looks its region's input shapes up in a table of those that have passed a trial. For others
it runs the plain form, and leaves the inputs behind for a trial after the step.
"""

from __future__ import annotations

from collections.abc import Iterable

import tensorflow as tf

from keras_xla_guard._build.region import Region
from keras_xla_guard._diagnose.kernels import has_plain_kernel
from keras_xla_guard._diagnose.target import device_type
from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.definition import define
from keras_xla_guard._graph.function import Function
from keras_xla_guard._graph.ir import Graph, Node, Value

# How many different inputs of one region a step can leave behind, as in a loop.
_SLOTS = 8


class Gates:
    """The tables of one function's gates, on the host."""

    def __init__(self, host: str) -> None:
        self.host = host
        with tf.device(host):
            new_table = tf.raw_ops.AnonymousMutableHashTable
            # Holds the fingerprints that have passed, and the serials of closed regions.
            self._verdicts = new_table(key_dtype=tf.int64, value_dtype=tf.int64)
            self._misses = new_table(key_dtype=tf.int64, value_dtype=tf.variant)
        self.handles = [self._verdicts, self._misses]

    def approve(self, region: Region, inputs: list[tf.Tensor]) -> None:
        graph = Graph([arg.copy([], []) for arg in region.graph.args], [], [])
        values = [Value(arg) for arg in graph.args]
        graph.results = [fingerprint(Builder(graph.nodes), self.host, region, values)]
        self._mark(Function(define(graph, "key"), optimized=False)(inputs)[0])

    def close(self, region: Region) -> None:
        """No more of its inputs are wanted for trials."""
        self._mark(region.serial)

    def _mark(self, key: tf.Tensor | int) -> None:
        with tf.device(self.host):
            keys = tf.reshape(tf.cast(key, tf.int64), [1])
            tf.raw_ops.LookupTableInsertV2(
                table_handle=self._verdicts, keys=keys, values=tf.ones_like(keys)
            )

    def take_misses(self, known: Iterable[Region]) -> list[tuple[Region, dict[Value, tf.Tensor]]]:
        """The inputs left behind, without the variables among them."""
        regions = {region.serial: region for region in known}
        with tf.device(self.host):
            keys, values = tf.raw_ops.LookupTableExportV2(
                table_handle=self._misses, Tkeys=tf.int64, Tvalues=tf.variant
            )
            tf.raw_ops.LookupTableRemoveV2(table_handle=self._misses, keys=keys)
            misses = []
            for key, place in sorted((key, place) for place, key in enumerate(keys.numpy())):
                region = regions.get(key // _SLOTS)
                if region is not None:
                    kept = [value for value in region.inputs if value.dtype != tf.resource]
                    dtypes = [tf.int64] + [value.dtype for value in kept]
                    tensors = tf.raw_ops.OptionalGetValue(
                        optional=values[place],
                        output_types=dtypes,
                        output_shapes=[None] * len(dtypes),
                    )
                    misses.append((region, dict(zip(kept, tensors[1:], strict=True))))
        return misses


def fingerprint(builder: Builder, host: str, region: Region, inputs: list[Value]) -> Value:
    on_host = Builder(builder.nodes, device=host)
    flat = on_host.constant([-1])
    words = [on_host.constant([region.serial], tf.int64)]
    by_dtype: dict[tf.DType, list[Value]] = {}
    for index in region.unsized:
        by_dtype.setdefault(inputs[index].dtype, []).append(inputs[index])
        if region.inputs[index].shape.rank is None:
            rank = runnable(builder.value("Rank", inputs[index]), host)
            words.append(on_host.value("Reshape", on_host.value("Cast", rank, DstT=tf.int64), flat))
    for alike in by_dtype.values():
        words += runnable(builder.value("ShapeN", alike, out_type=tf.int64), host).node.outputs
    for index in region.lowered.constants:
        value = inputs[index]
        if value.dtype.is_floating:
            value = on_host.value("Cast", value, DstT=tf.float64)
            value = on_host.value("Bitcast", value, type=tf.int64)
        words.append(on_host.value("Reshape", on_host.value("Cast", value, DstT=tf.int64), flat))
    if len(words) == 1:
        return on_host.constant(-region.serial, tf.int64)
    joined = on_host.value("ConcatV2", words, on_host.constant(0))
    row = on_host.value("Reshape", joined, on_host.constant([1, -1]))
    digest = on_host.value("Fingerprint", row, on_host.constant("farmhash64"))
    return on_host.value(
        "Reshape", on_host.value("Bitcast", digest, type=tf.int64), _scalar(on_host)
    )


def runnable(value: Value, host: str) -> Value:
    """Moves the op to the host if its device has no kernel for it. Soft placement may be off."""
    node = value.node
    if node.device and not has_plain_kernel(node, device_type(node.device)):
        node.device = host
    return value


def _scalar(builder: Builder) -> Value:
    return builder.constant([], tf.int32)


def fork(builder: Builder, condition: Value) -> tuple[Node, Node]:
    """Two nodes, of which only one is alive: the first if `condition` holds."""
    otherwise, then = builder.node("Switch", condition, condition).outputs
    return builder.node("Identity", then), builder.node("Identity", otherwise)


def join(builder: Builder, alternatives: list[Node]) -> Node:
    """A node that follows whichever of `alternatives` is alive."""
    return builder.node("Merge", [builder.constant(True, after=[each]) for each in alternatives])


def add_gate(
    builder: Builder, host: str, tables: list[Value], region: Region, inputs: list[Value]
) -> tuple[Node, Node, Node]:
    """Returns a node that is alive if XLA may run, one if not, and one that ends the gate."""
    on_host, (verdicts, misses) = Builder(builder.nodes, device=host), tables
    key, absent = fingerprint(builder, host, region, inputs), on_host.constant(0, tf.int64)

    def is_marked(key: Value, after: list[Node]) -> Value:
        mark = on_host.value("LookupTableFindV2", verdicts, key, absent, after=after)
        on_host.constant(True, after=[mark.node])
        return on_host.value("Cast", mark, DstT=tf.bool)

    approved, unknown = fork(on_host, is_marked(key, []))
    closed, wanted = fork(on_host, is_marked(on_host.constant(region.serial, tf.int64), [unknown]))
    kept = [value for value in inputs if value.dtype != tf.resource]
    if builder.device != host:
        # An edge between devices copies its tensor in every step, unless its source is dead.
        kept = [runnable(builder.value("Identity", each, after=[wanted]), host) for each in kept]
    bundle = on_host.value("OptionalFromValue", [key, *kept], after=[wanted])
    slot = on_host.value("FloorMod", key, on_host.constant(_SLOTS, tf.int64), after=[wanted])
    slot = on_host.value("AddV2", slot, on_host.constant(region.serial * _SLOTS, tf.int64))
    left_behind = on_host.node("LookupTableInsertV2", misses, slot, bundle)
    return approved, unknown, join(on_host, [approved, closed, left_behind])
