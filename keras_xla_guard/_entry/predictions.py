"""Joins the batches of a finished `predict`, before Keras would.

Keras first compares their shapes with eager ops, which takes longer than a small model's step.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tensorflow as tf


def join_batches(outputs: Any) -> None:
    """Leaves one tensor in each list of batches, unless they are ragged, sparse or scalars."""
    if isinstance(outputs, list) and _differ_only_in_rows(outputs):
        outputs[:] = [tf.concat(outputs, 0)]
    elif isinstance(outputs, Mapping | list | tuple):
        for each in outputs.values() if isinstance(outputs, Mapping) else outputs:
            join_batches(each)


def _differ_only_in_rows(batches: list[Any]) -> bool:
    if not all(isinstance(each, tf.Tensor) and each.ndim for each in batches):
        return False
    return len({(each.dtype, *each.shape.as_list()[1:]) for each in batches}) == 1
