"""Follows padded values through a graph, asking a handler at each op that meets one.

A padded value has its bound as the size of its first axis. Only its first `count` rows are real;
the others may hold anything, NaN included. A size measured from it exists twice: the true one,
for arithmetic on data, and the bound, for the shapes that XLA compiles in.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xla_guard._diagnose.constants import named_constant_inputs
from keras_xla_guard._graph import attrs as attr_codec
from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.evaluate import SHAPE_ARITHMETIC, static_value
from keras_xla_guard._graph.ir import Graph, Node, Value
from keras_xla_guard._graph.knowledge import LARGEST_SIZE_VECTOR
from keras_xla_guard._graph.sets import DisjointSets
from keras_xla_guard._rewrite.templates import Declined, require, splice

Handler = Callable[["At"], None]
SOURCES: dict[str, Handler] = {}
CONSUMERS: dict[str, Handler] = {}
# Stand-ins for unknown dimensions, to see which entries of a shape follow the count.
_PROBE_COUNTS, _PROBE_DIMENSION = (840, 1680), 11


def handles(op_types: str, table: dict[str, Handler] = CONSUMERS) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        table.update(dict.fromkeys(op_types.split(), handler))
        return handler

    return register


@dataclasses.dataclass
class Group:
    sources: list[Node]
    nodes: list[Node]
    # The padded values, and the sizes measured from them.
    values: list[Value]
    # Why it cannot be padded, if it cannot.
    refusal: str = ""


class Walk:
    def __init__(self, graph: Graph, is_source: Callable[[Node], bool]) -> None:
        self.graph = graph
        self.counts: dict[Value, Value] = {}
        # For each size measured from a padded value: the same size, of the bound.
        self.bounds: dict[Value, Value] = {}
        # Sums whose axes are known only at compile time. The reshape after each settles it.
        self.unsettled: set[Value] = set()
        self.padded_sources: set[Value] = set()
        self.added: list[Node] = []
        self.new_inputs: dict[Node, list[Value]] = {}
        self.replacements: dict[Value, Value] = {}
        self._sources = [node for node in graph.nodes if is_source(node)]
        self._members: list[Node] = []
        self._sets = DisjointSets[Node]()
        self._refusals: dict[Node, str] = {}
        sources = set(self._sources)
        for node in graph.nodes:
            self._visit(node, node in sources)
        for value in graph.results:
            if value in self.counts or value in self.unsettled:
                self._refusals.setdefault(value.node, "a value of that size is returned or saved")

    def commit(self) -> None:
        if self._refusals:
            raise Declined(next(iter(self._refusals.values())))
        for node, inputs in self.new_inputs.items():
            count = len(node.inputs)
            node.inputs, node.sizes = inputs[:count], inputs[count:]
        self.graph.nodes += self.added
        self.graph.redirect(self.replacements)
        self.graph.substitute({old.node: new.node for old, new in self.replacements.items()})
        self.graph.tidy()

    def groups(self) -> list[Group]:
        groups: dict[Node, Group] = {}
        for node in self._members:
            group = groups.setdefault(self._sets.find(node), Group([], [], []))
            group.nodes.append(node)
            group.values += [value for value in node.outputs if self._is_affected(value)]
            group.refusal = group.refusal or self._refusals.get(node, "")
        for node in self._sources:
            groups[self._sets.find(node)].sources.append(node)
        return list(groups.values())

    def _is_affected(self, value: Value) -> bool:
        return value in self.counts or value in self.bounds or value in self.unsettled

    def _visit(self, node: Node, is_source: bool) -> None:
        affected = [value for value in node.dependencies if self._is_affected(value)]
        if not is_source and not affected:
            return
        handler = SOURCES.get(node.op) if is_source else self._handler(node, affected)
        if handler is _uses_true_sizes:
            return
        self._members.append(node)
        self._sets.join([node, *(value.node for value in affected)])
        try:
            if handler is None or (node.op != "Reshape" and self.unsettled.intersection(affected)):
                raise Declined(f"{node.op} would see the padding")
            if affected and (node.sizes or node.bucket):
                raise Declined(f"{node.op} takes a size from the padded data")
            handler(At(self, node))
        except Declined as reason:
            self._refusals[node] = str(reason)

    def _handler(self, node: Node, affected: list[Value]) -> Handler | None:
        if all(value in self.bounds for value in affected):
            if node.op in SHAPE_ARITHMETIC and all(_is_size(value) for value in node.outputs):
                return _computes_sizes
            if not node.bodies and not set(named_constant_inputs(node)).intersection(affected):
                return _uses_true_sizes
        return CONSUMERS.get(node.op)


def _is_size(value: Value) -> bool:
    elements = value.shape.num_elements()
    is_small = elements is not None and elements <= LARGEST_SIZE_VECTOR
    return is_small and (value.dtype.is_integer or value.dtype == tf.bool)


def _uses_true_sizes(at: At) -> None:
    """The op takes a size as data, and the graph already gives it the true one."""


def _computes_sizes(at: At) -> None:
    for true, bound in zip(at.node.outputs, at.on_bounds(), strict=True):
        at.walk.bounds[true] = bound


class At:
    """What a handler can ask and do at one node. Inputs and outputs go by position."""

    def __init__(self, walk: Walk, node: Node) -> None:
        self.walk, self.node = walk, node
        # As a rewrite takes them: the op's own, and then its sizes.
        self.inputs = node.inputs + node.sizes
        self._builder = Builder(walk.added, node)

    @property
    def bucket(self) -> Value:
        if self.node.bucket is None:
            raise self.refusal()
        return self.node.bucket

    def attr(self, name: str, default: Any = None) -> Any:
        return attr_codec.decode(self.node.attrs[name]) if name in self.node.attrs else default

    def constant(self, place: int) -> Any:
        content = static_value(self.node.source.inputs[place])
        if content is None:
            raise self.refusal()
        return content.tolist()

    def rank(self, place: int) -> int:
        rank = self.node.inputs[place].shape.rank
        if rank is None:
            raise Declined(f"the rank of {self.node.op}'s input is not known")
        return rank

    def count(self, place: int) -> Value | None:
        return self.walk.counts.get(self.node.dependencies[place])

    def refusal(self) -> Declined:
        return Declined(f"{self.node.op} would see the padding")

    def shared_count(self, *places: int) -> Value:
        """The count of inputs that must all be padded alike."""
        counts = list(dict.fromkeys(self.count(place) for place in places))
        known = [count for count in counts if count is not None]
        if len(known) < len(counts):
            raise Declined(f"{self.node.op} joins it with a tensor of another size")
        for other in known[1:]:
            self.call(_require_equal, [known[0], other])
        return known[0]

    def only_padded(self, *places: int) -> None:
        """Decline if any other input is padded or is a size of something padded."""
        for place, value in enumerate(self.inputs):
            if place not in places and value in self.walk.counts:
                raise self.refusal()
            if value in self.walk.bounds and value in named_constant_inputs(self.node):
                self.use_bound(place, may_lead=False)

    def call(self, function: Callable[..., Any], values: list[Value], *leading: Hashable) -> Any:
        results = splice(self._builder, function, values, *leading)
        return results[0] if len(results) == 1 else results

    def set_input(self, place: int, value: Value) -> None:
        self.inputs[place] = value
        self.walk.new_inputs[self.node] = self.inputs

    def fill_padding(self, place: int, filler: Any = 0) -> None:
        count = self.count(place)
        if count is not None:
            self.set_input(place, self.call(fill_padding, [self.inputs[place], count], filler))

    def replace(self, value: Value, port: int = 0) -> None:
        self.walk.replacements[Value(self.node, port)] = value

    def mark_padded(self, count: Value, port: int | None = None) -> None:
        for value in self.node.outputs if port is None else [Value(self.node, port)]:
            self.walk.counts[value] = count
            self.walk.padded_sources.add(Value(self.node.source, value.port))

    def on_bounds(self) -> list[Value]:
        """The outputs of a copy of this node that takes bounds in place of true sizes."""
        inputs = [self.walk.bounds.get(value, value) for value in self.node.inputs]
        return self._builder.add(self.node.copy(inputs, [])).outputs

    def use_bound(self, place: int, may_lead: bool = True) -> Value | None:
        """Give the op the bound of a shape. Returns the true first entry, if that one differs."""
        true = self.node.inputs[place]
        if true not in self.walk.bounds:
            return None
        differs = self._differences(place, may_lead)
        leads = bool(len(differs) and differs[0])
        if any(differs[1:]) or (leads and not may_lead):
            raise Declined(f"{self.node.op} would move the padding off the first axis")
        self.set_input(place, self.walk.bounds[true])
        # The probe is only a good guess, so the step checks it.
        return self.call(_leading_size, [true, self.inputs[place]], leads) or None

    def follows_the_count(self, place: int) -> bool:
        return self.node.inputs[place] in self.walk.bounds and any(self._differences(place, True))

    def _differences(self, place: int, if_unknown: bool) -> Any:
        first, second = (self._probe(self.node.source.inputs[place], n) for n in _PROBE_COUNTS)
        return [if_unknown] if first is None or second is None else np.ravel(first != second)

    def _probe(self, size: Value, count: int) -> np.ndarray | None:
        def given(value: Value) -> Any:
            if value.node.op not in ("Shape", "ShapeN", "Size"):
                return None
            measured = value.node.inputs[value.port]
            if measured.shape.rank is None:
                return None
            shape = [_PROBE_DIMENSION if d is None else d for d in measured.shape]
            if measured in self.walk.padded_sources:
                shape[0] = count
            return np.prod(shape) if value.node.op == "Size" else shape

        return static_value(size, given)


def fill_padding(filler: Any, padded: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    shape = tf.shape(padded)
    filled = tf.fill(shape, tf.cast(tf.constant(filler, _exact_dtype(padded)), padded.dtype))
    return tf.raw_ops.Select(condition=tf.range(shape[0]) < count, x=padded, y=filled)


def _exact_dtype(tensor: tf.Tensor) -> tf.DType:
    return tensor.dtype if tensor.dtype.is_integer else tf.float32


def _require_equal(first: tf.Tensor, second: tf.Tensor) -> None:
    require(tf.equal(first, second))


def _leading_size(leads: bool, true: tf.Tensor, bound: tf.Tensor) -> tf.Tensor | None:
    true, bound = tf.reshape(true, [-1]), tf.reshape(bound, [-1])
    require(tf.equal(true[int(leads) :], bound[int(leads) :]))
    if not leads:
        return None
    require((true[0] >= 0) & (true[0] <= bound[0]))
    return tf.cast(true[0], tf.int32)
