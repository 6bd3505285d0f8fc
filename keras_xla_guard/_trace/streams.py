"""Turns stateful random ops into stateless ones on a counter that the guard owns.

A plain kernel keeps its place in the Philox stream to itself. With the place in a variable, every
plan draws the plain kernel's numbers, and a step can change plans without losing its place.
"""

from __future__ import annotations

import secrets

import numpy as np
import tensorflow as tf

from keras_xla_guard._compat import tf_internals
from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.ir import Graph, Node, Value, argument, pass_into

_STATELESS = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
}
# A plain kernel moves this far along its stream for each element that it draws.
_STRIDE = 256
_PHILOX = 1


class Streams:
    """The counters of one trace. They are the last arguments of its graph."""

    def __init__(self, graph: Graph) -> None:
        self.counters: list[tf.Tensor] = []
        self._epoch = tf_internals.seed_epoch()
        self._convert(graph, "")

    def rewind_if_reseeded(self) -> None:
        epoch = tf_internals.seed_epoch()
        if epoch is not self._epoch:
            self._epoch = epoch
            for counter in self.counters:
                _zero(counter)

    def _convert(self, graph: Graph, device: str) -> None:
        """Appends one argument to `graph` for each counter that it or its bodies need."""
        replacements: dict[Value, Value] = {}
        for node in list(graph.nodes):
            if node.op in _STATELESS:
                graph.args.append(self._new_counter(node.device or device))
                drawn = _draw(Builder(graph.nodes, node), node, Value(graph.args[-1]))
                replacements[Value(node)] = drawn
            for body in node.bodies:
                count = len(body.args)
                self._convert(body, node.device or device)
                needed, body.args = body.args[count:], body.args[:count]
                for arg in needed:
                    graph.args.append(argument(tf.resource, ()))
                    inside = pass_into(node, Value(graph.args[-1]))
                    body.redirect({Value(arg): inside[node.bodies.index(body)]})
        if replacements:
            graph.redirect(replacements)
            graph.substitute({old.node: new.node for old, new in replacements.items()})
            graph.tidy()

    def _new_counter(self, device: str) -> Node:
        with tf.device(device or tf_internals.device_scope()):
            name = tf_internals.anonymous_name()
            self.counters.append(tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=(), shared_name=name))
        _zero(self.counters[-1])
        return argument(tf.resource, ())


def _zero(counter: tf.Tensor) -> None:
    with tf.device(counter.device):
        tf.raw_ops.AssignVariableOp(resource=counter, value=tf.constant(0, tf.int64))


def _draw(builder: Builder, node: Node, counter: Value) -> Value:
    first = len(builder.nodes)
    seeds = node.attrs["seed"].i, node.attrs["seed2"].i
    if not any(seeds):
        seeds = secrets.randbits(63), secrets.randbits(63)
    shape, *bounds = node.inputs
    place = builder.value("ReadVariableOp", counter, dtype=tf.int64, after=node.controls)
    dimensions = builder.value("Cast", shape, DstT=tf.int64)
    size = builder.value("Prod", dimensions, builder.constant([0]))
    stride = builder.value("Mul", size, builder.constant(_STRIDE, tf.int64))
    builder.node("AssignAddVariableOp", counter, stride, after=[place.node])
    words = builder.value("Pack", [place, builder.constant(seeds[1], tf.int64)])
    position = builder.value("Bitcast", words, type=tf.uint64)
    key = builder.constant(np.array(seeds[:1], np.int64).view(np.uint64))
    inputs = [shape, key, position, builder.constant(_PHILOX), *bounds]
    drawn = builder.node(_STATELESS[node.op], *inputs, dtype=node.dtypes[0])
    drawn.shapes, drawn.name = node.shapes, node.name
    place.node.shapes = size.node.shapes = stride.node.shapes = [tf.TensorShape([])]
    words.node.shapes = position.node.shapes = [tf.TensorShape([2])]
    # These nodes replace the traced one for good, so each is a source of its own.
    for added in builder.nodes[first:]:
        added.copied_from = None
    return Value(drawn)
