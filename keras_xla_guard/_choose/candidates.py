"""The plans worth timing: the most XLA, and the same with costly families of ops outside."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable

from keras_xla_guard._diagnose.obstacles import Obstacle
from keras_xla_guard._graph.ir import LOOPS, Node
from keras_xla_guard._partition.plan import Policy
from keras_xla_guard._rewrite.prepare import Prepared

# The families that a plan leaves outside XLA. The plain graph is None.
Choice = frozenset[str] | None
# Below this, launching a region costs about what fusing its ops saves.
_LEAST_WORK = 6


def _matching(pattern: str) -> Callable[[Prepared], list[Node]]:
    matches = re.compile(pattern).search
    return lambda prepared: [node for node in prepared.graph.walk() if matches(node.op)]


def _scatters(prepared: Prepared) -> list[Node]:
    found = _matching("Segment|Scatter")(prepared)
    return [node for node in found if any(value.dtype.is_floating for value in node.inputs)]


def _loops(prepared: Prepared) -> list[Node]:
    loops = [node for node in prepared.graph.walk() if node.op in LOOPS]
    # Keras's own loop over several steps holds the whole model.
    bodies = [body for loop in loops if not loop.origin.is_keras_loop() for body in loop.bodies]
    return [node for body in bodies for node in body.walk() if node.op != "Const"]


def _rewritten(prepared: Prepared) -> list[Node]:
    padded = [
        node for node, obstacle in prepared.obstacles.items() if obstacle.id == "dynamic-size"
    ]
    return padded + [
        node for node, finding in prepared.repairs.items() if finding == "op-rewritten"
    ]


# In the order in which they are tried.
FAMILIES = {
    "convolutions": _matching("Conv|Pool"),
    "loops": _loops,
    "padded and rewritten ops": _rewritten,
    "scatters": _scatters,
    "matrix products": _matching("MatMul|Einsum"),
}


def families_in(prepared: Prepared) -> list[str]:
    return [name for name in FAMILIES if _members(name, prepared)]


def _members(family: str, prepared: Prepared) -> list[Node]:
    return [node for node in FAMILIES[family](prepared) if not node.always_compiled]


def first_guess(prepared: Prepared) -> frozenset[str]:
    """Also the fixed rule, for when no clock may decide."""
    target = prepared.target
    # XLA makes a GPU's scatters deterministic by running them one update at a time.
    on_a_gpu = ["scatters"] * target.deterministic
    slow = ["convolutions"] if target.device_type == "CPU" else on_a_gpu
    return frozenset(family for family in slow if _members(family, prepared))


def policy_for(outside: frozenset[str], prepared: Prepared, policy: Policy) -> Policy:
    members = [node for family in sorted(outside) for node in _members(family, prepared)]
    slower = {node: prepared.obstacles.get(node, Obstacle("")) for node in members}
    excluded = {**slower, **policy.excluded}
    return dataclasses.replace(policy, excluded=excluded, least_work=_LEAST_WORK)


def name_of(choice: Choice) -> str:
    if choice is None:
        return "the plain graph"
    return f"XLA without {' and '.join(sorted(choice))}" if choice else "XLA"
