"""How much a step has to decide as it runs, given its plan."""

from __future__ import annotations

import enum

from keras_xla_guard._diagnose import hazards
from keras_xla_guard._diagnose.constants import constant_inputs
from keras_xla_guard._graph import effects, op_types
from keras_xla_guard._graph.ir import Node, data_ancestors, written_handles
from keras_xla_guard._partition.plan import Plan, RegionPlan
from keras_xla_guard._rewrite.prepare import Prepared

# XLA cannot run these, but they treat each element apart, so their input settles their shape.
_ELEMENTWISE = frozenset(
    """AsString Bucketize LookupTableFindV2 RegexFullMatch StaticRegexFullMatch StaticRegexReplace
    StringLength StringLower StringStrip StringToHashBucket StringToHashBucketFast
    StringToHashBucketStrong StringToNumber StringUpper""".split()
)


class Layout(enum.Enum):
    # Nothing changes before the last region, and that one writes only if every check has passed.
    # So a step has one flag, and if that is down the whole step can run again plain.
    ATOMIC = enum.auto()
    # The step's arguments settle every region's shapes. Each region falls back on its own.
    DIRECT = enum.auto()
    # Some shapes show only as the step runs, so each region looks its own up in a table.
    GATED = enum.auto()


def layout_of(prepared: Prepared, plan: Plan) -> Layout:
    # A plain sampler keeps its place in its stream inside one function, which must run every step.
    has_streams = any(map(hazards.keeps_a_seeded_stream, prepared.graph.walk()))
    if has_streams or not _follows_from_arguments(prepared, plan):
        return Layout.GATED
    return Layout.ATOMIC if _changes_nothing_early(prepared, plan) else Layout.DIRECT


def _follows_from_arguments(prepared: Prepared, plan: Plan) -> bool:
    regions = plan.regions
    if plan.sized_by_data or any(each.depth or each.colour.is_varying for each in regions):
        return False
    fed = data_ancestors(node for region in regions for node in region.nodes)
    return all(_keeps_shapes_known(node, prepared) for node in fed if node in plan.outside)


def _keeps_shapes_known(node: Node, prepared: Prepared) -> bool:
    """Whether a rehearsal can run it, and finds the shapes that every such step will have."""
    is_sized = node not in prepared.obstacles or node.op in _ELEMENTWISE
    is_sized = is_sized or op_types.is_cudnn_rnn(node.op)
    is_sized = is_sized or all(value in prepared.knowledge for value in node.outputs)
    is_sized = is_sized or all(shape.is_fully_defined() for shape in node.shapes)
    is_sized = is_sized and all(
        v in prepared.knowledge for v in constant_inputs(node, prepared.knowledge)
    )
    return is_sized and not node.bodies and effects.is_harmless(node)


def _changes_nothing_early(prepared: Prepared, plan: Plan) -> bool:
    units = plan.schedules[prepared.graph]
    outside = [unit for unit in units if not isinstance(unit, RegionPlan)]
    # After a failed check, a loop could be fed values on which it never ends.
    if any(node.bodies or not effects.is_harmless(node) for node in outside):
        return False
    if len({region.colour.device for region in plan.regions}) > 1:
        return False
    return all(region is units[-1] for region in plan.regions if written_handles(region.nodes))
