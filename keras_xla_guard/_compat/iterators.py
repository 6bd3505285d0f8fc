"""Takes batches from a `tf.data` iterator with one op, by the iterator's private names."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf


class BatchReader:
    """Reads dense batches, without building each one anew from its type as the iterator does."""

    def __init__(self, iterator: Any) -> None:
        """The caller keeps `iterator` alive."""
        self._context = importlib.import_module("tensorflow.python.eager.context").context()
        self._get_next = importlib.import_module(
            "tensorflow.python.ops.gen_dataset_ops"
        ).iterator_get_next
        self._arguments = (
            iterator._iterator_resource,
            [each.as_datatype_enum for each in iterator._flat_output_types],
            [
                None if each.rank is None else each.as_list()
                for each in iterator._flat_output_shapes
            ],
        )
        self._pack = _packer(iterator.element_spec)
        # The same for any two iterators whose batches are nested and typed alike.
        self.kind = repr(iterator.element_spec)

    @classmethod
    def of(cls, iterator: Any) -> BatchReader | None:
        """None for any other iterator, such as a distributed one or one of ragged batches."""
        if not isinstance(iterator, tf.data.Iterator):
            return None
        try:
            specs = tf.nest.flatten(iterator.element_spec)
            is_dense = all(type(each) is tf.TensorSpec for each in specs)
            return cls(iterator) if specs and is_dense else None
        except (AttributeError, ImportError):
            return None

    @property
    def is_usable(self) -> bool:
        """Asynchronous execution would report the end of the data too late."""
        return self._context.executing_eagerly() and not self._context.is_async()

    def next_tensors(self) -> list[tf.Tensor]:
        try:
            return self._get_next(*self._arguments)
        except tf.errors.OutOfRangeError:
            raise StopIteration from None

    def batch_of(self, tensors: list[tf.Tensor]) -> Any:
        return self._pack(iter(tensors))


def _packer(spec: Any) -> Callable[[Iterator[tf.Tensor]], Any]:
    """A function that nests tensors as `spec` is nested."""
    if type(spec) is tf.TensorSpec:
        return next
    if type(spec) is tuple:
        parts = [_packer(each) for each in spec]
        return lambda tensors: tuple([pack(tensors) for pack in parts])
    if type(spec) is dict and all(type(name) is str for name in spec):
        # `tf.nest` flattens a dict by its sorted keys, and keeps its own order.
        named = [(name, _packer(spec[name])) for name in sorted(spec)]
        return lambda tensors: {**spec, **{name: pack(tensors) for name, pack in named}}
    leaves = range(len(tf.nest.flatten(spec)))
    return lambda tensors: tf.nest.pack_sequence_as(spec, [next(tensors) for _ in leaves])
