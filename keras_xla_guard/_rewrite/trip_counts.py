"""Tells XLA how often a counted loop and its gradient run.

A GPU otherwise sends the loop's condition to the host after every iteration, and waits.
"""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.ir import LOOPS, Graph, Node, Value, pass_into
from keras_xla_guard._graph.knowledge import Knowledge
from keras_xla_guard._rewrite.context import Context
from keras_xla_guard._rewrite.loop_bounds import counts, exact_iterations, is_known, step_of
from keras_xla_guard._rewrite.templates import splice


def state_trip_counts(graph: Graph, context: Context) -> None:
    if context.requirements.device_type == "CPU":
        return
    for inner in list(graph.graphs()):
        for loop in [node for node in inner.nodes if node.op in LOOPS]:
            # What an earlier loop has counted is known by now, and may be this one's limit.
            knowledge = Knowledge(graph, context.constants)
            is_counted = all(is_known(loop, each, knowledge) for each in counts(loop))
            if is_counted and not any(node.has_effect for node in loop.bodies[0].nodes):
                _state_trip_count(inner, loop)


def _state_trip_count(graph: Graph, loop: Node) -> None:
    builder, (condition, body) = Builder(graph.nodes, loop), loop.bodies
    trips = exact_iterations(loop, builder)
    if trips is None:
        return
    finals = {
        Value(loop, index): splice(builder, _after, [start, trips], step)[0]
        for index, start in enumerate(loop.inputs)
        if (step := step_of(loop, index))
    }
    # XLA works out the count only for a condition that tests one counter.
    limit, _ = pass_into(loop, trips)
    tested, counted = pass_into(loop, builder.constant(0))
    inside = Builder(body.nodes, loop)
    body.results[-1] = inside.value("AddV2", counted, inside.constant(1))
    condition.results = [Builder(condition.nodes, loop).value("Less", tested, limit)]
    condition.tidy()
    graph.redirect(finals)
    graph.tidy()


def _after(step: int, start: tf.Tensor, trips: tf.Tensor) -> tf.Tensor:
    return start + step * tf.cast(trips, start.dtype)
