"""Turns a region's assertions, which XLA would drop, into a flag.

A region whose flag is down has changed no variable. It is then run again plain, which raises
the very error that the user would have got without XLA.
"""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.ir import LOOPS, Graph, Node, Value, pass_into, written_handles
from keras_xla_guard._graph.knowledge import MEASURES, Knowledge
from keras_xla_guard._rewrite import loop_bounds
from keras_xla_guard._rewrite.templates import splice


class Checks:
    """Appends two results to a graph: the flag, and the number of a failed check or else 0."""

    def __init__(self, graph: Graph, knowledge: Knowledge) -> None:
        # The op behind each check. Check number 1 is the first.
        self.owners: list[Node] = []
        # A check on shapes alone has the same outcome in every step, so trials settle it.
        settled = [n for n in graph.nodes if n.op == "Assert" and n.inputs[0] in knowledge]
        builder = Builder(graph.nodes)
        on_shapes = [self._number_if_failed(builder, node) for node in settled]
        on_data = self._fold(graph)
        self.can_fail_in_a_step = on_data is not None
        zero = builder.constant(0)
        passed = builder.value("Equal", on_data or zero, zero)
        self.passed = passed if self.can_fail_in_a_step else None
        graph.results += [passed, _largest(builder, [on_data or zero, *on_shapes])]
        graph.tidy()

    def _number_if_failed(self, builder: Builder, check: Node) -> Value:
        self.owners.append(check.source)
        condition = builder.value("Reshape", check.inputs[0], builder.constant([], tf.int32))
        check.op, check.inputs, check.attrs = "NoOp", [], {}
        return builder.value(
            "SelectV2", condition, builder.constant(0), builder.constant(len(self.owners))
        )

    def _fold(self, graph: Graph) -> Value | None:
        builder, numbers = Builder(graph.nodes), []
        for node in list(graph.nodes):
            if node.op == "Assert":
                numbers.append(self._number_if_failed(builder, node))
            elif any(inner.op == "Assert" for body in node.bodies for inner in body.walk()):
                fold = self._fold_loop if node.op in LOOPS else self._fold_branch
                numbers.append(fold(builder, node))
        return _largest(builder, numbers) if numbers else None

    def _fold_branch(self, builder: Builder, branch: Node) -> Value:
        for body in branch.bodies:
            body.results.append(self._fold(body) or Builder(body.nodes).constant(0))
            body.tidy()
        branch.dtypes.append(tf.int32)
        branch.shapes.append(tf.TensorShape([]))
        return branch.outputs[-1]

    def _fold_loop(self, builder: Builder, loop: Node) -> Value:
        condition, body = loop.bodies
        is_counted = bool(loop_bounds.counts(loop))
        inside = Builder(body.nodes)
        first, numbers = builder.constant(0), [self._fold(body)]
        in_condition = self._fold(condition)
        if in_condition is not None:
            # A condition returns nothing but its verdict, so its checks are repeated beside it.
            checks = Graph(condition.args, list(condition.nodes), [in_condition])
            checks.tidy(keep=lambda node: False)
            (first,) = builder.inline(checks, loop.inputs)
            numbers += inside.inline(checks, body.results)
        seen_by_condition, so_far = pass_into(loop, first)
        body.results[-1] = _largest(inside, [so_far, *filter(None, numbers)])
        if not is_counted:
            # With a failed check behind it, the loop might never end.
            values = [condition.results[0], seen_by_condition]
            condition.results = splice(Builder(condition.nodes), _goes_on, values)
        condition.tidy()
        body.tidy()
        return loop.outputs[-1]


def _goes_on(verdict: tf.Tensor, failed_check: tf.Tensor) -> tf.Tensor:
    return tf.logical_and(tf.cast(verdict, tf.bool), tf.equal(failed_check, 0))


def _largest(builder: Builder, numbers: list[Value]) -> Value:
    largest = numbers[0]
    for number in numbers[1:]:
        largest = builder.value("Maximum", largest, number)
    largest.node.shapes[largest.port] = tf.TensorShape([])
    return largest


def write_after_checks(graph: Graph) -> None:
    """In a plain graph, let no update from the data land while an earlier check may still fail.

    A counter is left alone: in the user's plain step it advances long before any check runs.
    """
    from_data = {arg for arg in graph.args if arg.dtypes != [tf.resource]}
    builder = Builder([])
    checks: list[Node] = []
    for node in graph.nodes:
        if node.op not in MEASURES and not from_data.isdisjoint(node.predecessors):
            from_data.add(node)
        if checks and node in from_data and written_handles([node]):
            if len(checks) > 1:
                checks = [builder.node("NoOp", after=checks)]
            node.controls = [*node.controls, *checks]
        builder.nodes.append(node)
        if _can_fail(node):
            checks.append(node)
    graph.nodes = builder.nodes


def _can_fail(node: Node) -> bool:
    graphs = [*node.bodies, *filter(None, [node.rewrite])]
    return node.op == "Assert" or any(_can_fail(inner) for each in graphs for inner in each.nodes)
