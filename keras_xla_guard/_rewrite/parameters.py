"""Turns learning rates, seeds and the like into inputs, so that changing one compiles nothing."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import numpy as np
import tensorflow as tf

from keras_xla_guard._graph.builder import Builder, named_inputs
from keras_xla_guard._graph.evaluate import static_value
from keras_xla_guard._graph.ir import Graph, Node, Value, argument, pass_into
from keras_xla_guard._graph.knowledge import Knowledge
from keras_xla_guard._rewrite.context import Context

# The inputs in which XLA gains nothing from knowing a number. It does in a divisor or an exponent.
_PLACES = {"Mul": (0, 1), "AddV2": (0, 1), "Sub": (0, 1), "RealDiv": (0,)}
_IDENTITIES = (0, 1, -1)
# Which inputs of an op may be lifted.
Places = Callable[[Node, Knowledge], list[int]]


def lift_seeds(graph: Graph, context: Context) -> None:
    if any(map(seed_places, graph.walk())):
        _lift(graph, context, lambda node, knowledge: seed_places(node))


def lift_rates(graph: Graph, context: Context) -> None:
    _lift(graph, context, _rate_places)


def seed_places(node: Node) -> list[int]:
    named = named_inputs(node) if node.op.startswith("Stateless") and not node.bodies else []
    return [place for place, (name, _) in enumerate(named) if name == "seed"]


def _rate_places(node: Node, knowledge: Knowledge) -> list[int]:
    # A layer's constants belong to the architecture, and a size has to stay known to XLA.
    if node.op not in _PLACES or node.origin.layers or node.rule or Value(node) in knowledge:
        return []
    return list(_PLACES[node.op]) if node.dtypes[0] in (tf.float32, tf.float64) else []


def _lift(graph: Graph, context: Context, places: Places) -> None:
    """Appends one vector to the arguments for each type of number."""
    lifter = _Lifter(graph, Knowledge(graph, context.constants), places)
    lifter.lift(graph)
    for dtype, vector in lifter.vectors[graph].items():
        graph.args.append(vector.node)
        context.parameters.append(np.array(lifter.numbers[dtype], dtype.as_numpy_dtype))
    for inner in graph.graphs() if lifter.numbers else ():
        inner.tidy()


class _Lifter:
    def __init__(self, root: Graph, knowledge: Knowledge, places: Places) -> None:
        self._knowledge, self._places = knowledge, places
        self._owners = {
            body: (graph, node)
            for graph in root.graphs()
            for node in graph.nodes
            for body in node.bodies
        }
        self.vectors: dict[Graph, dict[tf.DType, Value]] = {graph: {} for graph in root.graphs()}
        self.numbers: dict[tf.DType, list[object]] = {}
        self._starts: dict[Hashable, int] = {}

    def lift(self, graph: Graph) -> None:
        lifted: dict[Hashable, Value] = {}
        for node in list(graph.nodes):
            for body in node.bodies:
                self.lift(body)
            for place in self._places(node, self._knowledge):
                value = node.inputs[place]
                content = static_value(value) if value in self._knowledge else None
                if content is None or (value.dtype.is_floating and not _is_a_rate(content)):
                    continue
                # An optimizer has the same constants for each variable, and they need one place.
                # Two that are equal by chance, in different uses, must not share one.
                use = node.op, node.origin.is_gradient, *(each.op for each in node.producers)
                key = value.dtype, content.tobytes(), use
                if key not in lifted:
                    lifted[key] = self._element(graph, key, value.dtype, content)
                node.inputs[place] = lifted[key]

    def _element(self, graph: Graph, key: Hashable, dtype: tf.DType, content: np.ndarray) -> Value:
        numbers, builder = self.numbers.setdefault(dtype, []), Builder(graph.nodes)
        if key not in self._starts:
            self._starts[key] = len(numbers)
            numbers += content.ravel().tolist()
        bounds = builder.constant([self._starts[key]]), builder.constant([content.size])
        part = builder.value("Slice", self._vector(graph, dtype), *bounds)
        element = builder.value("Reshape", part, builder.constant(content.shape, tf.int32))
        element.node.shapes = [tf.TensorShape(content.shape)]
        return element

    def _vector(self, graph: Graph, dtype: tf.DType) -> Value:
        if dtype not in self.vectors[graph]:
            if graph in self._owners:
                outer, owner = self._owners[graph]
                for body, inside in zip(
                    owner.bodies, pass_into(owner, self._vector(outer, dtype)), strict=True
                ):
                    self.vectors[body][dtype] = inside
            else:
                self.vectors[graph][dtype] = Value(argument(dtype, [None]))
        return self.vectors[graph][dtype]


def _is_a_rate(content: np.ndarray) -> bool:
    return content.ndim == 0 and np.isfinite(float(content)) and float(content) not in _IDENTITIES
