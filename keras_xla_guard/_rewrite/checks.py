"""Turns a region's assertions, which XLA would drop, into a flag.

A region whose flag is down has changed no variable. It is then run again plain, which raises
the very error that the user would have got without XLA.
"""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.ir import LOOPS, Graph, Node, Value, argument, pass_into, within
from keras_xla_guard._graph.knowledge import Knowledge
from keras_xla_guard._rewrite import loop_bounds
from keras_xla_guard._rewrite.context import Context
from keras_xla_guard._rewrite.templates import splice

# The flag is the number of a failed check, or else 0. TensorFlow keeps an int32 in host memory,
# so a GPU would have to copy it there in each step, needed or not.
FLAG_DTYPE = tf.int64
# The largest number wins, so a check of the user's counts for more than the finite check.
NOT_FINITE, FIRST_CHECK = 1, 2
# The rule's name on the nodes of the finite check.
FINITE_CHECK = "check_finite"
# On a GPU, each kernel can combine this many for less than a kernel of their own costs.
_FEW_CHECKS = 4


def drop_assertions(graph: Graph, context: Context) -> None:
    for node in graph.walk() if context.requirements.drops_assertions else ():
        if node.op == "Assert":
            node.op, node.inputs, node.attrs = "NoOp", [], {}


def fold_checks(graph: Graph, context: Context) -> None:
    """Appends the flag to the results, and to the arguments if the region takes one."""
    knowledge, builder = Knowledge(graph, context.constants), Builder(graph.nodes)
    folder = _Folder(context.check_owners, knowledge)
    settled = [n for n in graph.nodes if n.op == "Assert" and n.inputs[0] in knowledge]
    on_shapes = [folder.number_if_failed(builder, node) for node in settled]
    taken = []
    if context.requirements.takes_flag:
        graph.args.append(argument(FLAG_DTYPE, ()))
        taken = [Value(graph.args[-1])]
    on_data = taken + folder.fold(graph, taken)
    zero = builder.constant(0, FLAG_DTYPE)
    graph.results.append(_largest(builder, [zero, *on_data, *on_shapes]))
    if on_data and (context.requirements.device_type == "CPU" or len(on_data) > _FEW_CHECKS):
        # Or XLA works the flag out anew in the update of each variable, and so compiles code that
        # grows with the square of their number.
        graph.results[-1] = builder.value("XlaOptimizationBarrier", graph.results[-1:])
        graph.results[-1].node.shapes = [tf.TensorShape([])]
    if on_data:
        context.passed = builder.value("Equal", graph.results[-1], zero)
    graph.tidy()


class _Folder:
    def __init__(self, owners: list[Node], knowledge: Knowledge) -> None:
        self._owners, self._knowledge = owners, knowledge

    def number_if_failed(self, builder: Builder, check: Node) -> Value:
        is_finite_check = check.rule == FINITE_CHECK
        number = NOT_FINITE if is_finite_check else FIRST_CHECK + len(self._owners)
        self._owners += [] if is_finite_check else [check.source]
        condition = builder.value("Reshape", check.inputs[0], builder.constant([], tf.int32))
        check.op, check.inputs, check.attrs = "NoOp", [], {}
        passed, failed = (builder.constant(each, FLAG_DTYPE) for each in (0, number))
        return builder.value("SelectV2", condition, passed, failed)

    def fold(self, graph: Graph, earlier: Sequence[Value] = ()) -> list[Value]:
        """The flags of the checks in `graph`. `earlier` holds those of the checks before it."""
        builder, flags = Builder(graph.nodes), list[Value]()
        for node in list(graph.nodes):
            if node.op == "Assert":
                flags.append(self.number_if_failed(builder, node))
            elif node.bodies:
                # With a failed check behind it, a loop might never end.
                must_stop = loop_bounds.may_run_on(node, self._knowledge)
                stops_on = [*earlier, *flags] if must_stop else []
                if stops_on or any(inner.op == "Assert" for inner in within([node])):
                    fold = self._fold_loop if node.op in LOOPS else self._fold_branch
                    flags.append(fold(builder, node, _largest(builder, stops_on), must_stop))
        return flags

    def _fold_branch(self, builder: Builder, branch: Node, flag: Value, must_stop: bool) -> Value:
        inside = pass_into(branch, flag) if must_stop else []
        for index, body in enumerate(branch.bodies):
            flags = self.fold(body, inside[index : index + 1])
            body.results.append(_largest(Builder(body.nodes), flags))
            body.tidy()
        branch.dtypes.append(FLAG_DTYPE)
        branch.shapes.append(tf.TensorShape([]))
        return branch.outputs[-1]

    def _fold_loop(self, builder: Builder, loop: Node, flag: Value, must_stop: bool) -> Value:
        condition, body = loop.bodies
        inside = Builder(body.nodes)
        seen_by_condition, so_far = pass_into(loop, flag)
        flags = [so_far, *self.fold(body, [so_far])]
        in_condition = self.fold(condition)
        if in_condition:
            # A condition returns nothing but its verdict, so its checks are repeated beside it.
            largest = _largest(Builder(condition.nodes), in_condition)
            checks = Graph(condition.args, list(condition.nodes), [largest])
            checks.tidy(keep=lambda node: False)
            loop.inputs[-1] = _largest(builder, [flag, *builder.inline(checks, loop.inputs)])
            flags += inside.inline(checks, body.results)
        body.results[-1] = _largest(inside, flags)
        if must_stop:
            values = [condition.results[0], seen_by_condition]
            condition.results = splice(Builder(condition.nodes), _goes_on, values)
        condition.tidy()
        body.tidy()
        return loop.outputs[-1]


def _goes_on(verdict: tf.Tensor, flag: tf.Tensor) -> tf.Tensor:
    return tf.logical_and(tf.cast(verdict, tf.bool), tf.equal(flag, 0))


def _largest(builder: Builder, flags: Sequence[Value]) -> Value:
    largest = flags[0] if flags else builder.constant(0, FLAG_DTYPE)
    for flag in flags[1:]:
        largest = builder.value("Maximum", largest, flag)
    largest.node.shapes[largest.port] = tf.TensorShape([])
    return largest
