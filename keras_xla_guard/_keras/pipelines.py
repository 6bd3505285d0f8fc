"""Reads a `tf.data` pipeline: what its functions do, and its batches."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from keras_xla_guard._graph import effects, op_types
from keras_xla_guard._graph.ir import VARIABLE_READS

_USUAL_BUFFER = 2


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


def with_a_shallow_buffer(dataset: Any) -> Any:
    """Keras's pipeline around Python code, with the buffer that it has under single steps.

    Blocks drain a buffer that tunes itself, and so make it grow. None for any other pipeline.
    """
    is_prefetch = type(dataset).__name__ == "_PrefetchDataset"
    return dataset._input_dataset.prefetch(_USUAL_BUFFER) if is_prefetch else None


def can_be_read_ahead(dataset: Any) -> bool:
    """False for a pipeline that could tell how far training has got, as Python code could."""
    ops = _op_types_in(dataset)
    return ops is not None and not any(
        op in op_types.PYTHON_CALLS or op in VARIABLE_READS or effects.can_observe_order(op)
        for op in ops
    )


def _op_types_in(dataset: Any) -> set[str] | None:
    """Those of all its functions, or None if some of them cannot be seen."""
    found: set[str] = set()
    datasets = {id(dataset): dataset}
    pending = [dataset]
    try:
        for each in pending:
            specs = tf.nest.flatten(each.element_spec)
            if any(isinstance(spec, tf.data.DatasetSpec) for spec in specs):
                return None
            for wrapper in each._functions():
                found.update(_op_types(wrapper.function.graph))
            pending += [
                datasets.setdefault(id(other), other)
                for other in each._inputs()
                if id(other) not in datasets
            ]
    except AttributeError:
        return None
    return found


def _op_types(graph: Any) -> Iterator[str]:
    yield from (op.type for op in graph.get_operations())
    for function in graph._functions.values():
        yield from (node.op for node in function.cached_definition.node_def)
