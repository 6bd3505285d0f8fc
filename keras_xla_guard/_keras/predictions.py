"""Gathers the results of `predict` on the host as they come, in one array for each output.

Keras keeps every batch's result on the device, joins them there, and copies the whole to the host.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xla_guard import _host as host
from keras_xla_guard._compat import keras_loops, tf_internals
from keras_xla_guard._faults import let_through
from keras_xla_guard._graph.evaluate import byte_size

# Results are moved once there are this many bytes of them. A copy from a GPU waits for all the
# work that is queued there, so several batches share one, however large they are.
_BYTES_PER_MOVE = 8 << 20
_BATCHES_PER_WAIT = 4
# An array is made this much longer than it is expected to get, so that it seldom has to grow.
_SPARE = 1.125


def _tried_twice(function: Callable[..., Any]) -> Callable[..., Any]:
    """For work that loses nothing if it is cut short, so that a passing fault costs no result."""

    def run(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            let_through(error)
            return function(*arguments)

    return run


class Output:
    """Stands in for the list in which Keras's loop keeps the batches of one output."""

    def __init__(self, first: Any, expected_batches: Callable[[], int]) -> None:
        """`expected_batches` is only a hint, and gives 0 if their number is not known."""
        self._expected_batches, self._row = expected_batches, _row_of(first)
        # Whether all batches so far are dense, and differ in nothing but their number of rows.
        self._is_regular = self._row is not None
        self._waiting: collections.deque[Any] = collections.deque()
        self._waiting_bytes = 0
        # Regular batches go into the array. The others stay apart, for Keras to join.
        self._array: np.ndarray | None = None
        self._ends, self._batches = [0], 0
        self._apart: list[Any] = []
        self.append(first)

    @_tried_twice
    def append(self, batch: Any) -> None:
        # Moving comes first, so that a lone batch is never moved, and costs what it does in Keras.
        if self._is_time_to_move():
            self._move(self._expected_batches())
        if self._is_regular and _row_of(batch) != self._row:
            self._take_array_apart()
        self._waiting_bytes += sum(map(byte_size, _tensors_in(batch)))
        self._batches += 1
        self._waiting.append(batch)

    def joined(self, join_as_keras_does: Callable[[list[Any]], Any]) -> Any:
        if self._apart:
            self._move(0)
            with tf.device("CPU:0"):
                return join_as_keras_does(self._apart)
        if not self._is_regular or (self._array is None and len(self._waiting) == 1):
            return join_as_keras_does(list(self._waiting))
        self._move(0)
        assert self._array is not None
        self._array.resize((self._ends[-1], *self._array.shape[1:]), refcheck=False)
        return self._array

    def _is_time_to_move(self) -> bool:
        if self._waiting_bytes < _BYTES_PER_MOVE:
            return False
        return len(self._waiting) >= _BATCHES_PER_WAIT or not _is_on_a_device(self._waiting[0])

    def _move(self, expected_batches: int) -> None:
        """A batch leaves `_waiting` only once it is stored elsewhere."""
        waiting, size, self._waiting_bytes = self._waiting, self._waiting_bytes, 0
        if not self._is_regular:
            while waiting:
                self._apart.append(_copied_to_the_host(waiting[0]))
                waiting.popleft()
            return
        new_rows = sum(tf_internals.shape_tuple(batch)[0] for batch in waiting)
        array = self._with_room(self._ends[-1] + new_rows, expected_batches)
        if waiting and size < 2 * _BYTES_PER_MOVE and _is_on_a_device(waiting[0]):
            # One copy from the device takes less time than many small ones.
            waiting = self._waiting = collections.deque([tf.concat(list(waiting), 0)])
        while waiting:
            rows, start = tf_internals.as_array(waiting[0]), self._ends[-1]
            array[start : start + len(rows)] = rows
            self._ends.append(start + len(rows))
            waiting.popleft()

    def _with_room(self, rows: int, expected_batches: int) -> np.ndarray:
        """The array, long enough for that many rows."""
        assert self._row is not None
        (dtype, shape), batches = self._row, self._batches
        if self._array is None:
            # Rows that are never written take no memory.
            expected = math.ceil(_SPARE * rows * expected_batches / batches)
            if expected > rows and expected * math.prod(shape) * dtype.size < host.free_bytes():
                rows = expected
            self._array = np.empty((rows, *shape), dtype.as_numpy_dtype)
        elif rows > len(self._array):
            # This is `realloc`, which extends a large block without a copy of it.
            self._array.resize((math.ceil(_SPARE * rows), *shape), refcheck=False)
        return self._array

    def _take_array_apart(self) -> None:
        if self._array is not None and self._row is not None:
            batches = np.split(self._array, self._ends[1:])[:-1]
            with tf.device("CPU:0"):
                self._apart = [tf.constant(each, self._row[0]) for each in batches]
        self._is_regular, self._array = False, None


def replacements(names: Mapping[str, Any], expected_batches: Callable[[], int]) -> dict[str, Any]:
    """What Keras's `predict`, whose globals are `names`, is to use so that it fills `Output`s.

    It makes its lists by mapping `lambda batch: [batch]` over the first result.
    """

    @_tried_twice
    def on_leaf(function: Callable[[Any], Any], leaf: Any) -> Any:
        result = function(leaf)
        return Output(leaf, expected_batches) if type(result) is list else result

    @_tried_twice
    def join(concat: Callable[[list[Any]], Any], output: Output) -> Any:
        return output.joined(concat)

    return keras_loops.replacements_for_results(names, on_leaf, join)


def _row_of(batch: Any) -> tuple[tf.DType, tuple[int, ...]] | None:
    """The type and the shape of a batch's rows, if an array can hold them."""
    if not isinstance(batch, tf.Tensor):
        return None
    dtype, shape = batch.dtype, tf_internals.shape_tuple(batch)
    if not shape or dtype.is_quantized or not dtype.is_numpy_compatible:
        return None
    return dtype, shape[1:]


def _tensors_in(batch: Any) -> list[tf.Tensor]:
    if isinstance(batch, tf.RaggedTensor | tf.SparseTensor):
        return tf.nest.flatten(batch, expand_composites=True)
    return [batch] if isinstance(batch, tf.Tensor) else []


def _is_on_a_device(batch: Any) -> bool:
    return any("CPU" not in each.backing_device for each in _tensors_in(batch))


def _copied_to_the_host(batch: Any) -> Any:
    if not _is_on_a_device(batch):
        return batch
    with tf.device("CPU:0"):
        return tf.nest.map_structure(tf.identity, batch, expand_composites=True)
