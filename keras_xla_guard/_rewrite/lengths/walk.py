"""Follows the lengths through a graph, and asks a handler at each op that meets one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xla_guard._graph import attrs as attr_codec
from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.containers import Container, Containers
from keras_xla_guard._graph.ir import Graph, Node, Value, argument
from keras_xla_guard._rewrite.lengths import contents as arithmetic
from keras_xla_guard._rewrite.lengths.sizes import Axes, Dimension, Size, Sizes, padded_axes
from keras_xla_guard._rewrite.templates import Declined, splice

Handler = Callable[["At"], None]
HANDLERS: dict[str, Handler] = {}


def handles(op_types: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(op_types.split(), handler))
        return handler

    return register


def static_axes(value: Value) -> Axes | None:
    return None if value.shape.rank is None else tuple(value.shape.as_list())


def _static_shape(axes: Axes) -> tf.TensorShape:
    return tf.TensorShape([None if isinstance(size, Size) else size for size in axes])


class Walk:
    """What is known of the values of a graph, those inside its loops and branches included."""

    def __init__(self, graph: Graph, sizes: Sizes) -> None:
        self.graph, self.sizes, self.containers = graph, sizes, Containers(graph)
        self.axes: dict[Value, Axes | None] = {}
        # For small integer tensors: an array of dimensions. The graph itself computes the bucket's.
        self.contents: dict[Value, np.ndarray] = {}
        # For each list or optional: the axes and the contents of its items, and its length.
        self.items: dict[Container, tuple[Axes | None, np.ndarray | None]] = {}
        self.list_lengths: dict[Container, Dimension] = {}

    def run(self, open_axes: Mapping[int, Axes], place: int) -> list[Axes | None]:
        graph, shortfalls = self.graph, argument(tf.int64, [None], "shortfalls")
        for index, given in open_axes.items():
            self.note(Value(graph.args[index]), given)
        graph.args.insert(place, shortfalls)
        scope = Scope(self, graph, Value(shortfalls))
        scope.visit_all()
        if any(value.dtype == tf.variant for value in graph.results):
            raise Declined("the step returns a list or an optional")
        axes = [self.axes_of(value) for value in graph.results]
        graph.results = [scope.filled(scope.as_data(value)) for value in graph.results]
        graph.tidy()
        for each in (*open_axes.values(), *filter(None, axes)):
            for axis in padded_axes(each):
                self.sizes.slot(each[axis])
        shortfalls.shapes = [tf.TensorShape([self.sizes.slot_count])]
        return axes

    def axes_of(self, value: Value) -> Axes | None:
        return self.axes[value] if value in self.axes else static_axes(value)

    def note(self, value: Value, axes: Iterable[Dimension] | None) -> None:
        """Takes in what the trace knows of its shape, and passes on what the trace did not."""
        if axes is None:
            return
        axes, static = tuple(axes), static_axes(value)
        if static is not None and len(static) != len(axes):
            raise Declined(f"{value.node.op} gives another rank than expected")
        pairs = zip(axes, static or (None,) * len(axes), strict=True)
        axes = tuple(
            size if known is None else self.sizes.same(size, known) for size, known in pairs
        )
        for axis in padded_axes(axes):
            self.sizes.require_as_an_axis(axes[axis])
        self.axes[value] = axes
        value.node.shapes[value.port] = _static_shape(axes)

    def has_lengths(self, value: Value) -> bool:
        """Whether its elements are sizes that padding changes."""
        return value in self.contents and bool(padded_axes(tuple(self.contents[value].flat)))

    def is_affected(self, value: Value) -> bool:
        if value.dtype != tf.variant:
            return bool(padded_axes(self.axes.get(value))) or self.has_lengths(value)
        container = self.containers.of(value)
        item = self.items.get(container, (None, None))[0] or ()
        return bool(padded_axes((*item, self.list_lengths.get(container))))


class Scope:
    """One graph or body, with the nodes that the walk adds to it."""

    def __init__(self, walk: Walk, graph: Graph, shortfalls: Value) -> None:
        self.walk, self.graph, self.shortfalls = walk, graph, shortfalls
        self.builder = Builder(graph.nodes)
        self.replacements: dict[Value, Value] = {}
        self._made: dict[Hashable, Value] = {}

    def visit_all(self) -> None:
        for node in list(self.graph.nodes):
            node.rewire(lambda value: self.replacements.get(value, value))
            self.builder, self.walk.sizes.owner = Builder(self.graph.nodes, node), node.op
            self._visit(At(self, node))
        self.graph.results = [self.replacements.get(each, each) for each in self.graph.results]

    def _visit(self, at: At) -> None:
        node, walk = at.node, self.walk
        if (
            found := arithmetic.contents_of(node, walk.sizes, walk.contents, walk.axes_of)
        ) is not None:
            for port, content in enumerate(found):
                at.set_contents(content, port)
            return
        handler, is_affected = HANDLERS.get(node.op), any(map(walk.is_affected, node.inputs))
        if handler is None:
            unmet = (each for each in node.inputs if not walk.has_lengths(each))
            if any(map(walk.is_affected, unmet)) or (is_affected and not _has_fixed_shapes(node)):
                raise Declined(f"{node.op} would see the padding")
        elif (
            is_affected
            or node.bodies
            or tf.variant in (each.dtype for each in node.inputs + node.outputs)
        ):
            handler(at)
        elif not _has_fixed_shapes(node):
            # It meets no padding, but may tell a size that TensorFlow has not worked out.
            with contextlib.suppress(Declined):
                handler(at)
        for place, value in enumerate(node.inputs):
            if place not in at.takes_bounds:
                node.inputs[place] = self.as_data(value)

    def value(self, op: str, shape: Any, *inputs: Any, **attrs: Any) -> Value:
        value = self.builder.value(op, *inputs, **attrs)
        value.node.shapes = [tf.TensorShape(shape)]
        return value

    def _once(self, key: Hashable, make: Callable[[], Value]) -> Value:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def shortfall(self, size: Dimension, dtype: tf.DType = tf.int32) -> Value:
        """The bucket's value of `size`, less the true one."""

        def make() -> Value:
            if not isinstance(size, Size):
                return self.builder.constant(0, dtype)
            slot, axis = map(self.builder.constant, (self.walk.sizes.slot(size), 0))
            taken = self.value("GatherV2", [], self.shortfalls, slot, axis)
            return taken if dtype == tf.int64 else self.value("Cast", [], taken, DstT=dtype)

        return self._once((size, dtype), make)

    def as_data(self, value: Value) -> Value:
        """For sizes, the true ones. Any other value stays as it is."""
        if not self.walk.has_lengths(value):
            return value
        content = self.walk.contents[value]

        def make() -> Value:
            less = [self.shortfall(size, value.dtype) for size in content.flat]
            if content.ndim:
                less = [self.value("Pack", [content.size], less)]
            if content.ndim > 1:
                less = [
                    self.value(
                        "Reshape", content.shape, *less, self.builder.constant(content.shape)
                    )
                ]
            return self.value("Sub", content.shape, value, *less)

        return self._once(value, make)

    def bound(self, value: Value, axis: int) -> Value:
        """The padded size of that axis."""
        axes, constant = self.walk.axes[value], self.builder.constant
        assert axes is not None

        def make() -> Value:
            shape = self.value("Shape", [len(axes)], value)
            return self.value("GatherV2", [], shape, constant(axis), constant(0))

        return self._once(("bound", axes[axis]), make)

    def true_size(self, value: Value, axis: int) -> Value:
        size = (self.walk.axes[value] or ())[axis]
        return self._once(
            ("true", size),
            lambda: self.value("Sub", [], self.bound(value, axis), self.shortfall(size)),
        )

    def _is_real(self, value: Value, chosen: Sequence[int]) -> Value:
        """A mask that broadcasts to `value`, and is false in the padding of those axes."""
        axes, constant, (*others, last) = self.walk.axes[value] or (), self.builder.constant, chosen
        shape = [None if axis in chosen else 1 for axis in range(len(axes))]

        def make() -> Value:
            if others:
                parts = self._is_real(value, others), self._is_real(value, [last])
                return self.value("LogicalAnd", shape, *parts)
            places = self.value("Range", [None], constant(0), self.bound(value, last), constant(1))
            is_real = self.value("Less", [None], places, self.true_size(value, last))
            return self.value("Reshape", shape, is_real, constant([each or -1 for each in shape]))

        return self._once((len(axes), *((axis, axes[axis]) for axis in chosen)), make)

    def filled(self, value: Value, filler: Any = 0, along: Iterable[int] | None = None) -> Value:
        """`value`, with `filler` in its padding if any of the axes `along` has some."""
        axes = self.walk.axes.get(value)
        chosen = padded_axes(axes)
        if axes is None or not (chosen if along is None else set(chosen).intersection(along)):
            return value

        def make() -> Value:
            other = filler
            if not isinstance(filler, Value):
                number = (
                    b""
                    if value.dtype == tf.string
                    else np.array(filler, value.dtype.as_numpy_dtype)
                )
                other = self.builder.constant(number, value.dtype)
            result = self.builder.value("SelectV2", self._is_real(value, chosen), value, other)
            self.walk.note(result, axes)
            return result

        return self._once((value, filler), make)


def _has_fixed_shapes(node: Node) -> bool:
    return all(shape.is_fully_defined() for shape in node.shapes)


class At:
    """What a handler can ask and do at one node. Inputs and outputs go by position."""

    def __init__(self, scope: Scope, node: Node) -> None:
        self.scope, self.node, self.walk, self.sizes = scope, node, scope.walk, scope.walk.sizes
        # The inputs that give the op a shape. Sizes in any other become the true ones.
        self.takes_bounds: set[int] = set()

    def refusal(self) -> Declined:
        return Declined(f"{self.node.op} would see the padding")

    def attr(self, name: str, default: Any = None) -> Any:
        return attr_codec.decode(self.node.attrs[name]) if name in self.node.attrs else default

    def axes(self, place: int) -> list[Dimension]:
        axes = self.walk.axes_of(self.node.inputs[place])
        if axes is None:
            raise Declined(f"the rank of {self.node.op}'s input is not known")
        return list(axes)

    def shape(self, place: int) -> Any:
        """The dimensions in an input, as lists. The op itself gets those of the bucket."""
        self.takes_bounds.add(place % len(self.node.inputs))
        value = self.node.inputs[place]
        if value in self.walk.contents:
            return self.walk.contents[value].tolist()
        if not value.shape.is_fully_defined() or self.walk.is_affected(value):
            raise self.refusal()
        return np.full(value.shape.as_list(), None).tolist()

    def constant(self, place: int) -> Any:
        content = self.shape(place)
        if not all(isinstance(each, int) for each in tf.nest.flatten(content)):
            raise self.refusal()
        return content

    def axis_numbers(self, place: int, rank: int) -> list[int]:
        return [axis % max(rank, 1) for axis in tf.nest.flatten(self.constant(place))]

    def unpadded(self, *sizes: Dimension) -> None:
        if padded_axes(sizes):
            raise self.refusal()

    def broadcast(self, *shapes: Sequence[Dimension]) -> list[Dimension]:
        result: list[Dimension] = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis, size in enumerate(shape, len(result) - len(shape)):
                if size != 1:
                    result[axis] = (
                        size if result[axis] == 1 else self.sizes.same(result[axis], size)
                    )
        return result

    def fill(self, place: int, filler: Any = 0, along: Iterable[int] | None = None) -> None:
        self.node.inputs[place] = self.scope.filled(self.node.inputs[place], filler, along)

    def set_axes(self, axes: Iterable[Dimension] | None, port: int | None = None) -> None:
        axes = None if axes is None else tuple(axes)
        for value in self.node.outputs if port is None else [Value(self.node, port)]:
            self.walk.note(value, axes)

    def set_contents(self, content: np.ndarray, port: int = 0) -> None:
        """What does not depend on the lengths becomes a constant."""
        value = Value(self.node, port)
        if self.node.op != "Const" and all(isinstance(each, int) for each in content.flat):
            array = content.astype(value.dtype.as_numpy_dtype)
            value = self.scope.builder.constant(array, value.dtype)
            self.scope.replacements[Value(self.node, port)] = value
        self.walk.contents[value] = content
        self.walk.note(value, content.shape)

    def call(
        self, function: Callable[..., Any], values: Sequence[Value], *leading: Hashable
    ) -> Any:
        results = splice(self.scope.builder, function, values, *leading)
        return results[0] if results else None

    def like(
        self,
        model: Value,
        function: Callable[..., Any],
        values: Sequence[Value],
        *leading: Hashable,
    ) -> Value:
        """As `call`, for a result with the axes of `model`."""
        result = self.call(function, values, *leading)
        self.walk.note(result, self.walk.axes_of(model))
        return result

    @property
    def output(self) -> Value:
        """The first, or what has replaced it so far."""
        return self.scope.replacements.get(Value(self.node), Value(self.node))

    def replace_output(self, value: Value) -> None:
        self.scope.replacements[Value(self.node)] = value

    def rolled(self, value: Value, axis: int, by: Dimension, direction: int) -> Value:
        """`value`, moved along an axis by the shortfall of `by`: with 1 towards its end."""
        if not isinstance(by, Size):
            return value
        return self.like(value, _rolled, [value, self.scope.shortfall(by)], axis, direction)


def _rolled(axis: int, direction: int, x: tf.Tensor, distance: tf.Tensor) -> tf.Tensor:
    size = tf.shape(x)[axis]
    return tf.gather(x, (tf.range(size) - direction * distance) % size, axis=axis)
