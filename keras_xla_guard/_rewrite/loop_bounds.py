"""Works out how often a counted loop can run, which XLA needs for the states that it saves."""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.cut import cut_out
from keras_xla_guard._graph.evaluate import static_value
from keras_xla_guard._graph.ir import (
    ARGUMENT,
    LOOPS,
    Graph,
    Node,
    Value,
    data_ancestors,
    is_invariant,
    pass_into,
    within,
)
from keras_xla_guard._graph.knowledge import MEASURES, Knowledge
from keras_xla_guard._rewrite.templates import splice

# XLA allocates the saved states of every possible iteration. For a loop that may end early, that
# can be far more than plain TensorFlow ever holds.
MOST_SPARE_STACK_BYTES = 256 << 20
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


def may_run_on(node: Node, knowledge: Knowledge) -> bool:
    """Whether `node` is or holds a loop that no limit known from shapes is sure to end."""
    # The gradient of a loop makes just as many iterations as that loop did.
    loops = (each for each in within([node]) if each.op in LOOPS and not each.origin.is_gradient)
    return any(not any(is_known(loop, c, knowledge) for c in counts(loop)) for loop in loops)


def is_known(loop: Node, count: Count, knowledge: Knowledge) -> bool:
    return loop.inputs[count.variable] in knowledge and count.limit in knowledge


class Bound(NamedTuple):
    iterations: Value
    # Whether the loop makes just that many iterations.
    is_tight: bool


def iteration_bound(
    loop: Node, builder: Builder, knowledge: Knowledge, bytes_per_iteration: int
) -> Bound | None:
    """Adds nodes that compute, ahead of `loop`, the most iterations that it can make."""
    found = counts(loop)
    is_exact = _is_ended_by_counts(loop, found)
    known = [count for count in found if is_known(loop, count, knowledge)]
    # A bound from the data costs a compilation for each value, so it is the second choice.
    for chosen in filter(None, (known, found)):
        is_tight = is_exact and len(chosen) == len(found)
        bounds = [_iterations_of(loop, count, builder) for count in chosen]
        contents = [static_value(bound) for bound in bounds]
        most = MOST_SPARE_STACK_BYTES // max(bytes_per_iteration, 1)
        if is_tight or any(content is None or content <= most for content in contents):
            return Bound(splice(builder, _room_for_the_smallest, bounds)[0], is_tight)
    return None


def _is_ended_by_counts(loop: Node, found: list[Count]) -> bool:
    condition = loop.bodies[0]
    is_simple = not any(node.bodies for node in condition.nodes)
    return is_simple and len(found) == len(_conjuncts(condition.results[0]))


def exact_iterations(loop: Node, builder: Builder) -> Value | None:
    """As `iteration_bound`, for a loop that nothing but its counters can end."""
    found = counts(loop)
    if not _is_ended_by_counts(loop, found):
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


def cut_loops_short(graph: Graph, most: int) -> None:
    """A gradient's loop follows its forward loop, and so needs no limit of its own."""
    for inner in list(graph.graphs()):
        for loop in [n for n in inner.nodes if n.op in LOOPS and not n.origin.is_gradient]:
            condition, body = loop.bodies
            tested, counted = pass_into(loop, Builder(inner.nodes).constant(0))
            (body.results[-1],) = splice(Builder(body.nodes), _one_more, [counted])
            values = [condition.results[0], tested]
            condition.results = splice(Builder(condition.nodes), _unless_reached, values, most)
        inner.tidy()


def _one_more(count: tf.Tensor) -> tf.Tensor:
    return count + 1


def _unless_reached(most: int, goes_on: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    return tf.cast(goes_on, tf.bool) & (count < most)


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
    return data_ancestors([limit.node])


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
