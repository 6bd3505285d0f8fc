"""Chooses a rewrite for each op that needs one, and bounds the loops. Nothing is replaced yet.

Rewrites are applied region by region, so that each region keeps its plain form to compare with.
"""

from __future__ import annotations

import dataclasses
import math

import tensorflow as tf

from keras_xla_guard._diagnose import kernels
from keras_xla_guard._diagnose.obstacles import (
    Exclusion,
    Obstacle,
    Unreported,
    diagnose,
    finding_of,
)
from keras_xla_guard._diagnose.target import Devices, Target, device_type
from keras_xla_guard._faults import let_through
from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.evaluate import static_value
from keras_xla_guard._graph.ir import LOOPS, Graph, Node, Rewrite, Value
from keras_xla_guard._graph.knowledge import Knowledge
from keras_xla_guard._rewrite.check_order import loop_after_checks
from keras_xla_guard._rewrite.growing_arrays import reserve_final_sizes
from keras_xla_guard._rewrite.loop_bounds import counts, iteration_bound
from keras_xla_guard._rewrite.padding.buckets import add_bucket, widen_repeats
from keras_xla_guard._rewrite.plain_arithmetic import regroup_as_plain_does
from keras_xla_guard._rewrite.registry import Site, find_rewrite
from keras_xla_guard._rewrite.templates import Declined
from keras_xla_guard._rewrite.thresholds import find_thresholds

_NO_LIMIT = "Its gradient needs a limit on the iterations; `maximum_iterations` sets one."
_TOO_LARGE = "It may end early, and XLA would reserve memory for every iteration up to its limit."


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A traced graph with its diagnosis. Plans refer to its nodes, and never change it."""

    graph: Graph
    target: Target
    devices: Devices
    knowledge: Knowledge
    # What no rewrite lifts.
    obstacles: dict[Node, Exclusion]
    # The id of the finding for each node that is rewritten.
    repairs: dict[Node, str]
    # The nodes that were added to compute sizes, and are not the user's.
    added: frozenset[Node]
    # The loops whose stacks have room for more iterations than they may make.
    loosely_bounded: frozenset[Node]


def prepare(traced: Graph, target: Target) -> Prepared:
    graph = traced.copy()
    need_plain_kernel = _mark_thresholds(graph)
    repairer = _Repairer(graph, target)
    for node in need_plain_kernel:
        if node not in repairer.obstacles or finding_of(repairer.obstacles[node]) == "no-kernel":
            repairer.obstacles[node] = Obstacle("exact-rounding")
    for inner in list(graph.graphs()):
        repairer.repair(inner)
    added = frozenset(node for node in graph.walk() if node.name != node.source.name)
    knowledge = Knowledge(graph)
    for inner in graph.graphs():
        loop_after_checks(inner, knowledge)
        for node in inner.args + inner.nodes:
            node.copied_from = None
    found = repairer.obstacles, repairer.repairs, added, frozenset(repairer.loosely_bounded)
    return Prepared(graph, target, Devices(graph, target), knowledge, *found)


def _mark_thresholds(graph: Graph) -> set[Node]:
    """Marks the ops that must round as plain does. Returns those that only its kernel can."""
    found = find_thresholds(graph)
    if (found.exact or found.need_plain_kernel) and not graph.is_as_written:
        for inner in list(graph.graphs()):
            regroup_as_plain_does(inner, found.feeding)
        found = find_thresholds(graph)
    for node in found.exact | found.need_plain_kernel:
        node.is_exact = True
    return found.need_plain_kernel


class _Repairer:
    def __init__(self, graph: Graph, target: Target) -> None:
        self._target, self._devices, self._knowledge = (
            target,
            Devices(graph, target),
            Knowledge(graph),
        )
        self.obstacles = diagnose(graph, target, self._devices, self._knowledge)
        self.repairs: dict[Node, str] = {}
        self.loosely_bounded: set[Node] = set()

    def repair(self, graph: Graph) -> None:
        for node in list(graph.nodes):
            if node.op in LOOPS:
                self._bound_stacks(graph, node)
                if reserve_final_sizes(graph, node, self._knowledge):
                    self.repairs[node] = "loop-bounded"
            elif not node.bodies and not node.always_compiled:
                self._choose_rewrite(graph, node)
                if node not in self.obstacles:
                    add_bucket(graph, node, self._knowledge)
        graph.tidy()
        widen_repeats(graph, self._knowledge)

    def _choose_rewrite(self, graph: Graph, node: Node) -> None:
        obstacle = self.obstacles.get(node)
        if isinstance(obstacle, Unreported) or (obstacle and not obstacle.is_repairable):
            return
        wanted = device_type(self._devices[node])
        device = kernels.plain_device_type(node, wanted, self._target.deterministic)
        try:
            match = find_rewrite(Site(node, device, obstacle, self._knowledge))
        except Exception as error:
            let_through(error)
            # A rule that trips over an odd op costs that op its place in XLA, and no more.
            reason = error if isinstance(error, Declined) else f"its rule failed ({error!r:.200})"
            detail = f"It could not be rewritten, because {reason}."
            self.obstacles[node] = Obstacle(obstacle.id if obstacle else "unsafe-op", detail)
            return
        if match is not None:
            self.obstacles.pop(node, None)
            graph.nodes += match.size_nodes
            node.sizes, node.rewrite = (
                match.sizes,
                Rewrite(match.rule.function.__name__, match.graph, match.rule.is_for_speed),
            )
            if match.rule.finding:
                self.repairs[node] = match.rule.finding

    def _bound_stacks(self, graph: Graph, loop: Node) -> None:
        """XLA needs a size for each stack on which the loop saves values for its gradient."""
        stacks = [value.node for value in loop.inputs if value.node.op == "EmptyTensorList"]
        if not stacks:
            return
        items = (i for stack in stacks for i in self._knowledge.containers.of(Value(stack)).items)
        least_bytes = sum(map(_least_bytes, items))
        bound = iteration_bound(loop, Builder(graph.nodes, loop), self._knowledge, least_bytes)
        if bound is None:
            self.obstacles[loop] = Obstacle(
                "control-flow", _TOO_LARGE if counts(loop) else _NO_LIMIT
            )
            return
        if not bound.is_tight:
            self.loosely_bounded.add(loop)
        limits = (static_value(stack.inputs[1]) for stack in stacks)
        if any(limit is not None and limit <= 0 for limit in limits):
            self.repairs[loop] = "loop-bounded"
        for stack in stacks:
            stack.sizes = [bound.iterations]


def _least_bytes(value: Value) -> int:
    if value.shape.rank is None or value.dtype in (tf.variant, tf.resource, tf.string):
        return 0
    return math.prod(size or 1 for size in value.shape) * value.dtype.size
