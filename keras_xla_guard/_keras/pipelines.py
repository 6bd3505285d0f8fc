"""Reads the batches of a `tf.data` pipeline, or the arrays behind it."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf


def batch_reader(dataset: Any) -> Callable[[], list[tf.Tensor]]:
    """Starts an iterator over dense batches, and takes each with one op, as flat tensors."""
    specs = tf.nest.flatten(dataset.element_spec)
    dtypes = [spec.dtype.as_datatype_enum for spec in specs]
    shapes = [None if spec.shape.rank is None else spec.shape.as_list() for spec in specs]
    operations = importlib.import_module("tensorflow.python.ops.gen_dataset_ops")
    iterator = iter(dataset)
    reader = functools.partial(
        operations.iterator_get_next, iterator._iterator_resource, dtypes, shapes
    )
    reader.iterator = iterator  # type: ignore[attr-defined]
    return reader


def arrays_in(dataset: Any) -> Any:
    """The nest of whole tensors from which Keras's pipeline for arrays gathers its batches.

    None if some are ragged or sparse.
    """
    while len(inputs := dataset._inputs()) > 0:
        dataset = inputs[-1]  # The other input of Keras's `zip` gives the indices.
    specs = tf.nest.flatten(dataset.element_spec)
    none = tf.type_spec_from_value(None)
    if not all(isinstance(each, tf.TensorSpec) or each == none for each in specs):
        return None
    tensors = iter(dataset._tensors)
    leaves = [next(tensors) if isinstance(each, tf.TensorSpec) else None for each in specs]
    return tf.nest.pack_sequence_as(dataset.element_spec, leaves)
