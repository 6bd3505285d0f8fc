"""Chooses a rewrite for each op that needs one, and bounds the loops. Nothing is replaced yet.

Rewrites are applied region by region, so that each region keeps its plain form to compare with.
"""

from __future__ import annotations

import dataclasses

from keras_xla_guard._diagnose import kernels
from keras_xla_guard._diagnose.obstacles import Obstacle, diagnose
from keras_xla_guard._diagnose.target import Devices, Target, device_type
from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.evaluate import static_value
from keras_xla_guard._graph.ir import LOOPS, Graph, Node
from keras_xla_guard._graph.knowledge import Knowledge
from keras_xla_guard._rewrite.growing_arrays import reserve_final_sizes
from keras_xla_guard._rewrite.loop_bounds import MOST_ITERATIONS, iteration_bound
from keras_xla_guard._rewrite.padding.buckets import add_bucket, widen_repeats
from keras_xla_guard._rewrite.registry import Site, find_rewrite
from keras_xla_guard._rewrite.templates import Declined


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A traced graph with its diagnosis. Plans refer to its nodes, and never change it."""

    graph: Graph
    target: Target
    devices: Devices
    knowledge: Knowledge
    # What no rewrite lifts.
    obstacles: dict[Node, Obstacle]
    # The id of the finding for each node that is rewritten.
    repairs: dict[Node, str]
    # The nodes that were added to compute sizes, and are not the user's.
    added: frozenset[Node]


def prepare(traced: Graph, target: Target) -> Prepared:
    graph = traced.copy()
    copies = dict(zip(traced.args, graph.args, strict=True))
    variables = {copies[arg]: device for arg, device in target.variable_devices.items()}
    target = dataclasses.replace(target, variable_devices=variables)
    devices, knowledge = Devices(graph, target), Knowledge(graph)
    obstacles = diagnose(graph, target, devices, knowledge)
    repairs: dict[Node, str] = {}
    for inner in list(graph.graphs()):
        for node in list(inner.nodes):
            if node.op in LOOPS:
                _bound_saved_states(inner, node, knowledge, obstacles, repairs)
                if reserve_final_sizes(inner, node, knowledge):
                    repairs[node] = "loop-bounded"
            elif not node.bodies and not node.always_compiled:
                wanted = device_type(devices[node])
                device = kernels.plain_device_type(node, wanted, target.deterministic)
                site = Site(node, device, obstacles.get(node), knowledge)
                _choose_rewrite(inner, site, obstacles, repairs)
                if node not in obstacles:
                    add_bucket(inner, node, knowledge)
        inner.tidy()
        widen_repeats(inner, knowledge)
    added = frozenset(node for node in graph.walk() if node.name != node.source.name)
    for inner in graph.graphs():
        for node in inner.args + inner.nodes:
            node.copied_from = None
    devices, knowledge = Devices(graph, target), Knowledge(graph)
    return Prepared(graph, target, devices, knowledge, obstacles, repairs, added)


def _choose_rewrite(
    graph: Graph, site: Site, obstacles: dict[Node, Obstacle], repairs: dict[Node, str]
) -> None:
    node, obstacle = site.node, site.obstacle
    if obstacle is not None and not obstacle.is_repairable:
        return
    try:
        rewrite = find_rewrite(site)
    except Exception as error:
        # A rule that trips over an odd op costs that op its place in XLA, and no more.
        reason = error if isinstance(error, Declined) else f"its rule failed ({error!r:.200})"
        detail = f"It could not be rewritten, because {reason}."
        obstacles[node] = Obstacle(obstacle.id if obstacle else "unsafe-op", detail)
        return
    if rewrite is not None:
        obstacles.pop(node, None)
        graph.nodes += rewrite.size_nodes
        node.inputs += rewrite.sizes
        node.rewrite = rewrite.graph
        if rewrite.rule.finding:
            repairs[node] = rewrite.rule.finding


def _bound_saved_states(
    graph: Graph,
    loop: Node,
    knowledge: Knowledge,
    obstacles: dict[Node, Obstacle],
    repairs: dict[Node, str],
) -> None:
    unbounded = [
        value.node
        for value in loop.inputs
        if value.node.op == "EmptyTensorList" and not _has_usable_bound(value.node)
    ]
    if not unbounded:
        return
    bound = iteration_bound(loop, Builder(graph.nodes, loop), knowledge)
    if bound is None:
        detail = "Its gradient needs a limit on the iterations; `maximum_iterations` sets one."
        obstacles[loop] = Obstacle("control-flow", detail)
        return
    if any(static_value(stack.inputs[1]) is not None for stack in unbounded):
        repairs[loop] = "loop-bounded"
    for stack in dict.fromkeys(unbounded):
        stack.inputs[2:] = [bound]


def _has_usable_bound(stack: Node) -> bool:
    content = static_value(stack.inputs[1])
    return content is not None and 0 < content <= MOST_ITERATIONS
