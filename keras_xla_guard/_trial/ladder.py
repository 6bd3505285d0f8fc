"""Turns a failed trial into the smallest change of policy that may cure it."""

from __future__ import annotations

import dataclasses

from keras_xla_guard._diagnose.obstacles import Obstacle, Unreported
from keras_xla_guard._graph.ir import LOOPS, Graph, Node
from keras_xla_guard._partition.plan import Plan, Policy, RegionPlan
from keras_xla_guard._trial.outcomes import Failed, Fault

# Each retreat costs a compilation. After this many, whole regions go.
_MOST_OPS_BLAMED = 16


def retreat(
    graph: Graph, policy: Policy, plan: Plan, region: RegionPlan, failure: Failed
) -> Policy | None:
    """None if the fault lies with the size of these inputs, and no other plan would help."""
    culprit, is_memory = failure.culprit, failure.fault is Fault.OUT_OF_MEMORY
    padded = plan.padded_by.get(culprit, []) if culprit else plan.padded.intersection(region.walk())
    if padded:
        reason = "XLA failed on the padded form, or the step does not fit it"
        reason = "the padding would take too much memory" if is_memory else reason
        return dataclasses.replace(
            policy, unpadded={**policy.unpadded, **dict.fromkeys(padded, reason)}
        )
    if is_memory:
        loops = [culprit] if culprit else list(filter(_saves_states, region.walk()))
        return policy.excluding(loops, Obstacle("control-flow", failure.detail)) if loops else None
    if culprit is None or len(policy.blamed) >= _MOST_OPS_BLAMED:
        return policy.giving_up(region.walk(), failure.detail)
    blame, culprits = (failure.fault.value, culprit.op), [culprit]
    # The third op of a type to fail is seldom the last.
    if not culprit.bodies and (failure.is_general or policy.blamed.count(blame) >= 2):
        culprits = [node for node in graph.walk() if _is_like(node, culprit)]
    is_control_flow = culprit.bodies and failure.fault is Fault.COMPILE_ERROR
    finding = "control-flow" if is_control_flow else failure.fault.value
    obstacle = Obstacle(finding, failure.detail, evidence=failure.evidence)
    policy = policy.excluding(failure.contributors, Unreported.FOLLOWS)
    return dataclasses.replace(policy.excluding(culprits, obstacle), blamed=(*policy.blamed, blame))


def _saves_states(node: Node) -> bool:
    return node.op in LOOPS and any(each.op == "EmptyTensorList" for each in node.producers)


def _is_like(node: Node, other: Node) -> bool:
    if node.op != other.op or node.dtypes != other.dtypes:
        return False
    return [value.dtype for value in node.inputs] == [value.dtype for value in other.inputs]
