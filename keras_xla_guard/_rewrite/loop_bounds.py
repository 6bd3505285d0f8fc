"""Works out how often a counted loop can run, which XLA needs for the states that it saves."""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.cut import cut_out
from keras_xla_guard._graph.evaluate import static_value
from keras_xla_guard._graph.ir import ARGUMENT, Node, Value, ancestors, is_invariant
from keras_xla_guard._graph.knowledge import MEASURES, Knowledge
from keras_xla_guard._rewrite.templates import splice

# XLA allocates the saved states of every possible iteration, so a "never reached" limit is none.
MOST_ITERATIONS = 100_000
# For `counter <op> limit`: the direction in which the counter must move, and whether it may
# reach the limit.
_COMPARISONS = {
    "Less": (1, False),
    "LessEqual": (1, True),
    "Greater": (-1, False),
    "GreaterEqual": (-1, True),
}


class Count(NamedTuple):
    """A test in a loop's condition that a counter has not passed a fixed limit."""

    variable: int
    step: int
    limit: Value
    is_inclusive: bool


def counts(loop: Node) -> list[Count]:
    condition = loop.bodies[0]
    found = []
    for test in _conjuncts(condition.results[0]):
        if test.op in _COMPARISONS:
            direction, is_inclusive = _COMPARISONS[test.op]
            for (counter, limit), sign in ((test.inputs, 1), (test.inputs[::-1], -1)):
                if counter.node in condition.args and _is_fixed(loop, limit):
                    variable = condition.args.index(counter.node)
                    step = step_of(loop, variable)
                    if step * direction * sign > 0:
                        found.append(Count(variable, step, limit, is_inclusive))
    return found


def iteration_bound(loop: Node, builder: Builder, knowledge: Knowledge) -> Value | None:
    """Adds nodes that compute, ahead of `loop`, the most iterations that it can make."""
    from_shapes: list[Value] = []
    from_data: list[Value] = []
    for count in counts(loop):
        start, bound = loop.inputs[count.variable], _iterations_of(loop, count, builder)
        content = static_value(bound)
        if content is None or content <= MOST_ITERATIONS:
            is_known = start in knowledge and count.limit in knowledge
            (from_shapes if is_known else from_data).append(bound)
    # A bound from the data costs a compilation for each value, so it is the second choice.
    bounds = from_shapes or from_data
    return splice(builder, _room_for_the_smallest, bounds)[0] if bounds else None


def exact_iterations(loop: Node, builder: Builder) -> Value | None:
    """As `iteration_bound`, for a loop that nothing but its counters can end."""
    condition, found = loop.bodies[0], counts(loop)
    if len(found) != len(_conjuncts(condition.results[0])) or any(
        n.bodies for n in condition.nodes
    ):
        return None
    return splice(builder, _smallest, [_iterations_of(loop, count, builder) for count in found])[0]


def _iterations_of(loop: Node, count: Count, builder: Builder) -> Value:
    ends = [loop.inputs[count.variable], _hoist(loop, count.limit, builder)]
    return splice(builder, _iterations, ends, count.step, count.is_inclusive)[0]


def _iterations(step: int, is_inclusive: bool, start: tf.Tensor, limit: tf.Tensor) -> tf.Tensor:
    distance = (tf.cast(limit, tf.int64) - tf.cast(start, tf.int64)) * (1 if step > 0 else -1)
    iterations = (distance + int(is_inclusive) + abs(step) - 1) // abs(step)
    return tf.cast(tf.minimum(tf.maximum(tf.reshape(iterations, []), 0), tf.int32.max), tf.int32)


def _room_for_the_smallest(*bounds: tf.Tensor) -> tf.Tensor:
    return tf.maximum(_smallest(*bounds), 1)


def _smallest(first: tf.Tensor, *others: tf.Tensor) -> tf.Tensor:
    return tf.minimum(first, _smallest(*others)) if others else first


def _conjuncts(value: Value) -> list[Node]:
    node = value.node
    if node.op == "LogicalAnd":
        return _conjuncts(node.inputs[0]) + _conjuncts(node.inputs[1])
    if node.op in ("Identity", "Squeeze"):
        return _conjuncts(node.inputs[0])
    if node.op in ("If", "StatelessIf"):
        # How AutoGraph writes `a and b`, and a loop with `break`.
        otherwise = node.bodies[1].results[value.port]
        if otherwise.node in node.bodies[1].args:
            otherwise = node.operands[node.bodies[1].args.index(otherwise.node)]
        content = static_value(otherwise)
        tested = node.inputs[0]
        passes_it_on = tested.node.op == "Squeeze" and otherwise == tested.node.inputs[0]
        if otherwise == tested or passes_it_on or (content is not None and not content.any()):
            return _conjuncts(tested)
    return [node]


def step_of(loop: Node, variable: int) -> int:
    """How much a loop variable grows in each iteration, or 0 if it is not a counter."""
    body = loop.bodies[1]
    counter, update = Value(body.args[variable]), body.results[variable].node
    while update.op == "Identity":
        update = update.inputs[0].node
    if not counter.dtype.is_integer or update.op not in ("Add", "AddV2", "Sub"):
        return 0
    orders = [update.inputs] if update.op == "Sub" else [update.inputs, update.inputs[::-1]]
    for first, second in orders:
        content = static_value(second) if first == counter else None
        if content is not None and content.size == 1:
            return -content.item() if update.op == "Sub" else content.item()
    return 0


def _parts(limit: Value) -> list[Node]:
    return ancestors([limit.node], lambda node: [value.node for value in node.inputs])


def _is_fixed(loop: Node, limit: Value) -> bool:
    args = loop.bodies[0].args
    for node in _parts(limit):
        if node.op == ARGUMENT and not is_invariant(loop, args.index(node)):
            return False
        if node.bodies or (node.is_stateful and node.op not in MEASURES):
            return False
    return True


def _hoist(loop: Node, limit: Value, builder: Builder) -> Value:
    cutting = cut_out([node for node in _parts(limit) if node.op != ARGUMENT], [limit])
    outer = [loop.inputs[loop.bodies[0].args.index(value.node)] for value in cutting.inputs]
    return builder.inline(cutting.graph, outer)[0]
