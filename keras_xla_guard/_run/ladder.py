"""Turns a failed trial into the smallest change of policy that may cure it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from keras_xla_guard._build.region import Region
from keras_xla_guard._diagnose.obstacles import Obstacle
from keras_xla_guard._graph.ir import Graph, Node
from keras_xla_guard._partition.plan import Plan, Policy
from keras_xla_guard._trial.verdicts import Failed

# Each retreat costs a compilation. After this many, whole regions go.
_MOST_OPS_BLAMED = 16


class Ladder:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._blamed: list[tuple[str, str]] = []

    def retreat(self, policy: Policy, plan: Plan, region: Region, failure: Failed) -> Policy:
        culprit = failure.culprit
        padded = plan.padded_by.get(culprit, []) if culprit else region.padded
        if padded:
            reason = "XLA failed on the padded form, or the step does not fit it"
            unpadded = {**policy.unpadded, **dict.fromkeys(padded, reason)}
            return dataclasses.replace(policy, unpadded=unpadded)
        if culprit is None or len(self._blamed) >= _MOST_OPS_BLAMED:
            return give_up(policy, region.plan.walk(), failure.detail)
        fault = (failure.kind, culprit.op)
        culprits = [culprit]
        # The second op of a type to fail is seldom the last.
        if not culprit.bodies and (failure.is_general or self._blamed.count(fault) >= 2):
            culprits = [node for node in self._graph.walk() if _is_like(node, culprit)]
        self._blamed.append(fault)
        kind = (
            "control-flow" if culprit.bodies and failure.kind == "compile-error" else failure.kind
        )
        return _excluding(policy, culprits, Obstacle(kind, failure.detail))


def give_up(policy: Policy, nodes: Iterable[Node], detail: str) -> Policy:
    nodes = [node for node in nodes if node.op != "Const"]
    return _excluding(policy, nodes, Obstacle("region-plain", detail))


def _excluding(policy: Policy, nodes: list[Node], obstacle: Obstacle) -> Policy:
    return dataclasses.replace(
        policy, excluded={**dict.fromkeys(nodes, obstacle), **policy.excluded}
    )


def _is_like(node: Node, other: Node) -> bool:
    if node.op != other.op or node.dtypes != other.dtypes:
        return False
    return [value.dtype for value in node.inputs] == [value.dtype for value in other.inputs]
