"""Estimates the size of a value whose shape the trace may know only in part."""

from __future__ import annotations

import math

from keras_xla_guard._graph.ir import Value

# For an axis of unknown size, which is mostly the batch's.
_USUAL_SIZE = 32


def usual_element_count(value: Value) -> int:
    """0 if not even the rank is known."""
    if value.shape.rank is None:
        return 0
    return math.prod(_USUAL_SIZE if size is None else size for size in value.shape)
