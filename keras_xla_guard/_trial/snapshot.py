"""The values on which a plan is verified."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import tensorflow as tf

from keras_xla_guard._build.region import Region
from keras_xla_guard._graph.handles import new_variable, read
from keras_xla_guard._graph.ir import Value
from keras_xla_guard._graph.knowledge import Knowledge
from keras_xla_guard._trial.history import Signature

RegionInputs = Sequence[tuple[Region, Mapping[Value, tf.Tensor]]]


@dataclasses.dataclass(frozen=True)
class Snapshot:
    signature: Signature
    # The inputs of a step.
    inputs: list[tf.Tensor]
    # Inputs of single regions, without their variables, such as those that a gate has kept. If
    # there are any, only those regions are tried.
    region_inputs: RegionInputs = ()


def contents_of(inputs: list[tf.Tensor], dtypes: Mapping[int, tf.DType]) -> dict[int, tf.Tensor]:
    """What some of the variables among `inputs` hold now. A later write leaves it as it is."""
    return {index: read(inputs[index], dtype) for index, dtype in dtypes.items()}


def with_contents(inputs: list[tf.Tensor], contents: Mapping[int, tf.Tensor]) -> list[tf.Tensor]:
    """`inputs`, with variables of their own that real steps do not change."""
    return [
        new_variable(contents[index], tensor.device) if index in contents else tensor
        for index, tensor in enumerate(inputs)
    ]


def gather(
    region: Region, known: Mapping[Value, tf.Tensor], knowledge: Knowledge
) -> list[tf.Tensor]:
    """The inputs of `region`. Inside a loop, a variable goes by the step's argument for it."""

    def look_up(value: Value) -> tf.Tensor:
        return known[value] if value in known else look_up(knowledge.outer_value[value])

    return [look_up(value) for value in region.inputs]


def gather_kept(region: Region, values: Mapping[Value, tf.Tensor]) -> list[tf.Tensor]:
    """The inputs of `region` that a gate has kept, with None for each variable."""
    return [values.get(value) for value in region.inputs]
