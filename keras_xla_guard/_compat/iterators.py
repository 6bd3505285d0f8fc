"""The private names of `tf.data` pipelines and of their iterators."""

from __future__ import annotations

import functools
import gc
import importlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf


def running_datasets() -> list[Any]:
    """The dataset of each iterator that is alive, or None for one that does not tell."""
    kinds = [tf.data.Iterator]
    for kind in kinds:
        kinds += kind.__subclasses__()
    # TensorFlow keeps no list of them, but an object refers to its class.
    iterators = [vars(each) for each in gc.get_referrers(*kinds) if type(each) in kinds]
    # Those that stand for an argument in a trace have no pipeline behind them.
    return [
        each.get("_dataset")
        for each in iterators
        if isinstance(each.get("_iterator_resource"), tf.__internal__.EagerTensor)
    ]


def inputs_of(stage: Any) -> list[Any]:
    return stage._inputs()


def graphs_of(stage: Any) -> list[Any]:
    """Those of the functions that one stage of a pipeline calls."""
    return [wrapper.function.graph for wrapper in stage._functions()]


def op_types_in(graph: Any) -> set[str]:
    """Those of the functions that it calls included."""
    functions = (each.cached_definition for each in graph._functions.values())
    inner = {node.op for function in functions for node in function.node_def}
    return inner | {op.type for op in graph.get_operations()}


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
    # The iterator has to live as long as its resource is read.
    reader.iterator = iterator  # type: ignore[attr-defined]
    return reader


def arrays_in(dataset: Any) -> Any:
    """The nest of whole tensors from which Keras's pipeline for arrays gathers its batches.

    None if some are ragged or sparse.
    """
    while inputs := inputs_of(dataset):
        dataset = inputs[-1]  # The other input of Keras's `zip` gives the indices.
    specs = tf.nest.flatten(dataset.element_spec)
    none = tf.type_spec_from_value(None)
    if not all(isinstance(each, tf.TensorSpec) or each == none for each in specs):
        return None
    tensors = iter(dataset._tensors)
    leaves = [next(tensors) if isinstance(each, tf.TensorSpec) else None for each in specs]
    return tf.nest.pack_sequence_as(dataset.element_spec, leaves)
