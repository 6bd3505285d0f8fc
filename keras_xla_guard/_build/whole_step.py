"""Runs a step that is one region through the function that its trial has set up.

TensorFlow reads a region several times over for each function that calls it, which would add
a tenth to the start-up of a large model.
"""

from __future__ import annotations

from collections.abc import Mapping

import tensorflow as tf

from keras_xla_guard._build.region import Region
from keras_xla_guard._compat.tf_internals import FlatCall
from keras_xla_guard._graph.ir import Graph, Value
from keras_xla_guard._partition.plan import Plan, RegionPlan


def whole_step_call(
    graph: Graph, plan: Plan, regions: Mapping[RegionPlan, Region]
) -> FlatCall | None:
    """None if the step holds anything but one region, which gives all its results."""
    units = plan.schedules[graph]
    only = units[0] if len(units) == 1 else None
    if not isinstance(only, RegionPlan) or not set(graph.results) <= set(only.outputs):
        return None
    region = regions[only]
    arguments = {Value(arg): index for index, arg in enumerate(graph.args)}
    outputs = {value: index for index, value in enumerate(only.outputs)}
    taken = [arguments[value] for value in region.inputs]
    used = [taken[index] for index in region.lowered.used]
    given = [outputs[value] for value in graph.results]
    launch = region.launch
    # Built here and not in a step, so that a fault in building it costs only speed.
    plain = region.plain if region.lowered.checks.can_fail_in_a_step else None

    def run(inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        *_, checks_passed, _ = results = launch([inputs[index] for index in used])
        if plain is not None and not checks_passed:
            with tf.device(region.plan.colour.device):
                results = plain([inputs[index] for index in taken])
        return [results[index] for index in given]

    return run
