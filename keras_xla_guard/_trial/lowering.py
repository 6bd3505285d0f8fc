"""The compiler IR of a region, also for a kind of device that this machine lacks."""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._build.by_value import by_value
from keras_xla_guard._build.region import Region
from keras_xla_guard._compat.compiler_ir import function_ir
from keras_xla_guard._diagnose import target
from keras_xla_guard._graph.emit import Function
from keras_xla_guard._trial.copies import read


def compiler_ir(region: Region, inputs: list[tf.Tensor], stage: str, device_type: str) -> str:
    """`inputs` line up with `region.inputs`. Nothing runs, so no variable or stream moves.

    `stage` is "hlo" or, for a device that is present, "optimized_hlo". Raises `ValueError` if the
    region does not lower.
    """
    device, used = region.plan.colour.device, region.lowered.used
    taken = [inputs[index] for index in used]
    if target.device_type(device) == device_type and target.is_present(device):
        with region.compiling():
            return function_ir(region.xla.name, taken, stage, device)
    if stage != "hlo" and not tf.config.list_logical_devices(device_type):
        raise ValueError(f'Without a {device_type}, the only stage is "hlo", not "{stage}".')
    dtypes = {}
    for place, index in enumerate(used):
        if index in region.variable_dtypes:
            taken[place] = _content(inputs[index], region.variable_dtypes[index])
            dtypes[place] = taken[place].dtype
    function = Function(by_value(region.lowered.graph, dtypes), "region", compiled=True)
    with region.compiling():
        return function_ir(function.name, taken, stage, device, platform=device_type)


def _content(handle: tf.Tensor, dtype: tf.DType | None) -> tf.Tensor:
    if dtype is None:  # The region takes only the variable's shape.
        return tf.zeros(tf.raw_ops.VariableShape(input=handle))
    return read(handle, dtype)
