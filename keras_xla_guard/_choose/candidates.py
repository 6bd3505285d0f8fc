"""The plans worth timing: the most XLA, and the same in parts or with costly ops outside."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable

from keras_xla_guard._choose.parts import later_parts
from keras_xla_guard._diagnose.obstacles import Obstacle
from keras_xla_guard._graph.ir import LOOPS, Node
from keras_xla_guard._partition.plan import Policy
from keras_xla_guard._rewrite.prepare import Prepared

# The families that a plan leaves outside XLA, and `IN_PARTS` if it cuts the rest. None is plain.
Choice = frozenset[str] | None
# Below this, launching a region costs about what fusing its ops saves.
_LEAST_WORK = 6
IN_PARTS = "in parts"


def _matching(pattern: str) -> Callable[[Prepared], list[Node]]:
    matches = re.compile(pattern).search
    return lambda prepared: [node for node in prepared.graph.walk() if matches(node.op)]


def _filter_gradients(prepared: Prepared) -> list[Node]:
    """Only the optimizer needs them, so they leave XLA at the cost of one more region."""
    is_cpu = prepared.target.device_type == "CPU"
    return _matching("BackpropFilter")(prepared) if is_cpu else []


def _convolutions(prepared: Prepared) -> list[Node]:
    # A pooling op that a rule has rewritten is at least as fast inside.
    found = _matching("Conv|Pool")(prepared)
    return [node for node in found if "Pool" not in node.op or node.rewrite is None]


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
    "convolutions": _convolutions,
    "filter gradients": _filter_gradients,
    "loops": _loops,
    "padded and rewritten ops": _rewritten,
    "scatters": _scatters,
    "matrix products": _matching("MatMul|Einsum"),
    IN_PARTS: lambda prepared: list(later_parts(prepared)),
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
    slow = ["filter gradients", IN_PARTS] if target.device_type == "CPU" else on_a_gpu
    return frozenset(family for family in slow if _members(family, prepared))


def policy_for(outside: frozenset[str], prepared: Prepared, policy: Policy) -> Policy:
    families = sorted(outside - {IN_PARTS})
    members = [node for family in families for node in _members(family, prepared)]
    slower = {node: prepared.obstacles.get(node, Obstacle("")) for node in members}
    excluded = {**slower, **policy.excluded}
    parts = later_parts(prepared) if IN_PARTS in outside else {}
    return dataclasses.replace(policy, excluded=excluded, least_work=_LEAST_WORK, later_parts=parts)


def name_of(choice: Choice) -> str:
    if choice is None:
        return "the plain graph"
    name, outside = f"XLA {IN_PARTS}" if IN_PARTS in choice else "XLA", sorted(choice - {IN_PARTS})
    return f"{name} without {' and '.join(outside)}" if outside else name
