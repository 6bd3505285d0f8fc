"""Feeds batches to a Keras step with one eager op and little Python.

Each step still fetches its own batch and goes through the guard, so nothing runs ahead of the loop.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

from keras_xla_guard._compat import keras_internals, tf_internals
from keras_xla_guard._compat.iterators import BatchReader
from keras_xla_guard._entry import functions
from keras_xla_guard._run.guarded_function import GuardedFunction


def fed_directly(function: Any, model: Any, guard: GuardedFunction) -> Any:
    """What stands in for Keras's `train_function` or `test_function`."""
    shortcuts = functions.shortcuts_of(keras_internals.step_on_fetched_batch(function))
    if shortcuts is None:
        return function
    # Weakly, so that an input pipeline ends with its job.
    readers: weakref.WeakKeyDictionary[Any, BatchReader | None] = weakref.WeakKeyDictionary()

    def reader_of(iterator: Any) -> BatchReader | None:
        try:
            return readers[iterator]
        except KeyError:
            return readers.setdefault(iterator, BatchReader.of(iterator))
        except TypeError:  # Python's own iterators have no weak references.
            return None

    def step_function(iterator: Any) -> Any:
        reader = reader_of(iterator)
        is_left_to_keras = model.steps_per_execution != 1 or guard.options.is_off
        if is_left_to_keras or not (reader and reader.is_usable):
            return function(iterator)
        tensors = reader.next_tensors()
        kind = reader.kind, *map(tf_internals.shape_tuple, tensors)
        # Keras takes the batch from a Python iterator as it is.
        return shortcuts.call_like(
            kind, tensors, lambda: function(iter([reader.batch_of(tensors)]))
        )

    return step_function


def feed_predictions_directly(loop: keras_internals.Loop) -> None:
    """`predict` fetches its batches itself, from any Python iterator."""
    keras_internals.wrap_iterators(loop, _quickly)


def _quickly(iterator: Any) -> Iterator[Any]:
    reader = BatchReader.of(iterator)
    return _Batches(iterator, reader) if reader and reader.is_usable else iterator


class _Batches:
    def __init__(self, iterator: Any, reader: BatchReader) -> None:
        self._iterator, self._reader = iterator, reader

    def __iter__(self) -> _Batches:
        return self

    def __next__(self) -> Any:
        return self._reader.batch_of(self._reader.next_tensors())
