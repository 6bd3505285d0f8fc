"""The compiler IR of a region, also for a kind of device that this machine lacks."""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._build.by_value import by_value
from keras_xla_guard._build.region import Region
from keras_xla_guard._compat.compiler_ir import function_ir
from keras_xla_guard._diagnose import target
from keras_xla_guard._graph.definition import Definition, Form, define
from keras_xla_guard._graph.function import Function
from keras_xla_guard._graph.handles import read
from keras_xla_guard._graph.ir import Node
from keras_xla_guard._trial import compile_errors
from keras_xla_guard._trial.outcomes import Failed


def compiler_ir(region: Region, inputs: list[tf.Tensor], stage: str, device_type: str) -> str:
    """`inputs` line up with `region.inputs`. Nothing runs, so no variable or stream moves.

    `stage` is "hlo" or, for a device that is present, "optimized_hlo". Raises `ValueError` if the
    region does not lower.
    """
    if stage != "hlo" and not tf.config.list_logical_devices(device_type):
        raise ValueError(f'Without a {device_type}, the only stage is "hlo", not "{stage}".')
    function, taken, platform = _form_for(region, inputs, device_type)
    with region.compiling():
        return function_ir(function.name, taken, stage, region.plan.colour.device, platform)


def lowering_failure(region: Region, inputs: list[tf.Tensor]) -> Failed | None:
    """None if the region lowers for its device, or if lowering cannot tell."""
    device = region.plan.colour.device
    try:
        function, taken, platform = _form_for(region, inputs, target.device_type(device))
    except ValueError:
        return None
    try:
        with region.compiling():
            function_ir(function.name, taken, "hlo", device, platform)
        return None
    except (ValueError, tf.errors.OpError) as error:
        message = str(error).removeprefix("Failed getting HLO text: ").strip("'")
    culprit = compile_errors.named_op(region, function.definition, message)
    # Passing variables by value changes the ops that use them, so the fault may lie with that.
    if platform and (culprit is None or _uses_a_variable(culprit)):
        return None
    return compile_errors.failure(message, culprit)


def readable_form(region: Region) -> Definition:
    """The region's form for XLA, with the names that the user's ops have."""
    return define(region.lowered.graph, "region", Form.COMPILED_READABLY)


def _uses_a_variable(node: Node) -> bool:
    return any(value.dtype == tf.resource for value in node.inputs)


def _form_for(
    region: Region, inputs: list[tf.Tensor], device_type: str
) -> tuple[Function, list[tf.Tensor], str | None]:
    """The function to lower, its inputs, and the platform to name if it is not the region's."""
    device, used = region.plan.colour.device, region.lowered.used
    taken = region.xla_inputs(inputs)
    if target.device_type(device) == device_type and target.is_present(device):
        return Function(readable_form(region)), taken, None
    dtypes = {}
    for place, index in enumerate(used):
        if index in region.variable_dtypes:
            taken[place] = content_of(inputs[index], region.variable_dtypes[index])
            dtypes[place] = taken[place].dtype
    graph = by_value(region.lowered.graph, dtypes)
    return Function(define(graph, "region", Form.COMPILED_READABLY)), taken, device_type


def content_of(handle: tf.Tensor, dtype: tf.DType | None) -> tf.Tensor:
    if dtype is None:  # The region takes only the variable's shape.
        return tf.zeros(tf.raw_ops.VariableShape(input=handle))
    return read(handle, dtype)
