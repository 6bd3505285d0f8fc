"""The batches of one iterator, some of which may have been fetched ahead of their steps."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Hashable
from typing import Any

import tensorflow as tf

from keras_xla_guard._compat import datasets, tf_internals
from keras_xla_guard._compat.iterators import BatchReader
from keras_xla_guard._graph import effects, op_types
from keras_xla_guard._graph.ir import VARIABLE_READS


@dataclasses.dataclass(slots=True)
class Batch:
    tensors: list[tf.Tensor]
    # The same for batches that are nested, typed and shaped alike.
    kind: Hashable
    # What the step function returns for it, if its step has already run.
    result: Any = None
    # Whether that is the result of a later step of the same call.
    has_later_result: bool = False


class BatchQueue:
    def __init__(self, reader: BatchReader) -> None:
        self.reader = reader
        # An error, or the end of the data, is raised only when its turn has come.
        self._ahead: collections.deque[Batch | Exception] = collections.deque()

    def take(self) -> Batch:
        batch = self._ahead.popleft() if self._ahead else self._fetch()
        if isinstance(batch, Exception):
            raise batch
        return batch

    def peek(self, kind: Hashable, most: int) -> list[Batch]:
        """Up to `most` of the next batches, as long as they are of that kind."""
        alike: list[Batch] = []
        for place in range(most):
            if place == len(self._ahead):
                try:
                    self._ahead.append(self._fetch())
                except (StopIteration, tf.errors.OpError) as error:
                    self._ahead.append(error.with_traceback(None))
            batch = self._ahead[place]
            if isinstance(batch, Exception) or batch.kind != kind:
                break
            alike.append(batch)
        return alike

    def _fetch(self) -> Batch:
        tensors = self.reader.next_tensors()
        return Batch(tensors, (self.reader.kind, *map(tf_internals.shape_tuple, tensors)))


def can_be_read_ahead(dataset: Any) -> bool:
    """False for a pipeline that could tell how far training has got, as Python code could."""
    ops = datasets.op_types_in(dataset)
    return ops is not None and not any(
        op in op_types.PYTHON_CALLS or op in VARIABLE_READS or effects.can_observe_order(op)
        for op in ops
    )
