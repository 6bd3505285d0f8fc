"""The plans worth timing: the most XLA, and the same in parts or with costly ops outside."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable

from keras_xla_guard._compat import tf_internals
from keras_xla_guard._diagnose.hazards import scatters_floats
from keras_xla_guard._diagnose.obstacles import Unreported, finding_of
from keras_xla_guard._graph.ir import LOOPS, Node
from keras_xla_guard._partition.parts import later_parts
from keras_xla_guard._partition.plan import Policy
from keras_xla_guard._rewrite.loop_products import products_summed_by
from keras_xla_guard._rewrite.prepare import Prepared
from keras_xla_guard._rewrite.slice_gradients import items_cleared_by, slices_added_by
from keras_xla_guard._rewrite.summed_products import product_summed_by
from keras_xla_guard._runtime import room
from keras_xla_guard._schedule.variants import MOST_XLA, Family, Variant
from keras_xla_guard._trial.whole_step import can_be_replayed

# Below this, launching a region costs about what fusing its ops saves.
_LEAST_WORK, _LEAST_WORK_IN_A_LOOP = 6, 40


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
    def scatters(node: Node) -> bool:
        return any(map(scatters_floats, node.rewrite.graph.walk() if node.rewrite else [node]))

    return list(filter(scatters, prepared.graph.walk()))


def _loops(prepared: Prepared) -> list[Node]:
    loops = [node for node in prepared.graph.walk() if node.op in LOOPS]
    # Keras's own loop over several steps holds the whole model.
    bodies = [body for loop in loops if not loop.origin.is_keras_loop() for body in loop.bodies]
    return [node for body in bodies for node in body.walk() if node.op != "Const"]


def _rewritten(prepared: Prepared) -> list[Node]:
    padded = [
        node
        for node, obstacle in prepared.obstacles.items()
        if finding_of(obstacle) == "dynamic-size"
    ]
    return padded + [
        node for node, finding in prepared.repairs.items() if finding == "op-rewritten"
    ]


def _sped_up(prepared: Prepared) -> list[Node]:
    patterns = product_summed_by, products_summed_by, slices_added_by, items_cleared_by
    return [
        node
        for node in prepared.graph.walk()
        if (node.rewrite and node.rewrite.is_for_speed) or any(find(node) for find in patterns)
    ]


def _in_later_parts(prepared: Prepared) -> list[Node]:
    """With oneDNN, parts were only ever measured to cost time. With a pool they cost memory."""
    return (
        []
        if tf_internals.uses_onednn() or room.peak_in_a_pool("CPU:0")
        else list(later_parts(prepared))
    )


_MEMBERS: dict[Family, Callable[[Prepared], list[Node]]] = {
    Family.CONVOLUTIONS: _convolutions,
    Family.FILTER_GRADIENTS: _filter_gradients,
    Family.LOOPS: _loops,
    Family.REWRITTEN: _rewritten,
    Family.SCATTERS: _scatters,
    Family.PRODUCTS: _matching("MatMul|Einsum"),
    Family.SPEED_PASSES: _sped_up,
    Family.IN_PARTS: _in_later_parts,
}


def _members(family: Family, prepared: Prepared) -> list[Node]:
    return [node for node in _MEMBERS[family](prepared) if not node.always_compiled]


def _leaves_most_convolutions_as_they_are(prepared: Prepared) -> bool:
    """XLA's own lose to oneDNN's. Those that a rule turns into other arithmetic do not."""
    found = _matching("Conv")(prepared)
    forms = [node.rewrite.graph.walk() if node.rewrite else [node] for node in found]
    return 2 * sum(any("Conv" in each.op for each in form) for form in forms) > len(found)


def first_guess(prepared: Prepared, needs_xla: bool) -> tuple[Variant, tuple[Family, ...]]:
    """It is also the fixed rule, for when no clock may decide. With it, the families to try."""
    target = prepared.target
    present = [family for family in Family if _members(family, prepared)]
    slow = [Family.FILTER_GRADIENTS, Family.IN_PARTS] * (target.device_type == "CPU")
    if slow and tf_internals.uses_onednn() and _leaves_most_convolutions_as_they_are(prepared):
        slow = [Family.CONVOLUTIONS]
    guess = frozenset(present).intersection(slow)
    if needs_xla and not can_be_replayed(prepared.graph):
        # No trial can show that plain has a kernel for each op that would stay outside.
        guess = MOST_XLA.families
    # What the first guess leaves outside is the least likely to gain from coming in.
    return Variant(guess), tuple(sorted(present, key=guess.__contains__))


def policy_for(variant: Variant, prepared: Prepared, policy: Policy) -> Policy:
    outside = [family for family in Family if family in variant.outside]
    members = [node for family in outside for node in _members(family, prepared)]
    slower = {node: prepared.obstacles.get(node, Unreported.BY_CHOICE) for node in members}
    excluded = {**slower, **policy.excluded}
    parts = later_parts(prepared) if Family.IN_PARTS in variant.families else {}
    return dataclasses.replace(
        policy,
        excluded=excluded,
        least_work=_LEAST_WORK,
        least_work_in_a_loop=_LEAST_WORK_IN_A_LOOP,
        later_parts=parts,
        uses_speed_passes=Family.SPEED_PASSES not in variant.families,
    )
