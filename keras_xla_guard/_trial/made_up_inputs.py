"""Inputs for a region that no rehearsal reaches, as behind a Python callback or in a loop."""

from __future__ import annotations

from collections.abc import Mapping

import tensorflow as tf

from keras_xla_guard._build.region import Region
from keras_xla_guard._graph.evaluate import static_value
from keras_xla_guard._graph.ir import Value
from keras_xla_guard._graph.knowledge import Knowledge


def made_up_inputs(
    region: Region, known: Mapping[Value, tf.Tensor], knowledge: Knowledge, open_size: int = 0
) -> list[tf.Tensor] | None:
    """Zeros for what is not known. None if a shape or a compile-time constant is missing.

    An `open_size` stands in for each size that the trace does not know.
    """
    inputs = []
    for index, value in enumerate(region.inputs):
        while value not in known and value in knowledge.outer_value:
            value = knowledge.outer_value[value]
        tensor = known[value] if value in known else _zeros_for(region, index, value, open_size)
        if tensor is None:
            return None
        inputs.append(tensor)
    return inputs


def _zeros_for(region: Region, index: int, value: Value, open_size: int) -> tf.Tensor | None:
    if value.dtype in (tf.resource, tf.variant):
        return None
    if index in region.lowered.constants:
        # Zeros for a size or an axis would raise errors that no real step has.
        content = static_value(value)
        return None if content is None else tf.constant(content, value.dtype)
    arg = Value(region.graph.args[index])
    # A callback's result has no shape until the next op states one.
    stating = [n for n in region.graph.nodes if n.op in ("EnsureShape", "Reshape")]
    shapes = [value.shape, arg.shape, *(n.shapes[0] for n in stating if n.inputs[0] == arg)]
    if open_size and value.shape.rank is not None:
        shapes.append(tf.TensorShape([open_size if size is None else size for size in value.shape]))
    return next((tf.zeros(s, value.dtype) for s in shapes if s.is_fully_defined()), None)
