"""Stand-ins for variables, so that a trial changes nothing."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from keras_xla_guard._build.region import Region
from keras_xla_guard._compat.tf_internals import FlatCall
from keras_xla_guard._graph.handles import assign, new_variable, read
from keras_xla_guard._trial.cancellation import stop_if_cancelled
from keras_xla_guard._trial.comparison import Digest

_may_borrow = contextvars.ContextVar("may_borrow", default=False)


class Copies:
    """A function's inputs, with a stand-in for each variable that it writes."""

    def __init__(self, inputs: list[tf.Tensor], written: Mapping[int, tf.DType]) -> None:
        self._dtypes = written
        # While these are held, XLA cannot reuse their memory, or spoil it if it runs out.
        self.before = {index: read(inputs[index], dtype) for index, dtype in written.items()}
        self.inputs = list(inputs)
        for index, content in self.before.items():
            self.inputs[index] = new_variable(content, inputs[index].device)

    @classmethod
    def for_region(cls, region: Region, inputs: list[tf.Tensor]) -> Copies:
        return cls(inputs, {index: region.variable_dtypes[index] for index in region.written})

    def after(self, index: int) -> tf.Tensor:
        return read(self.inputs[index], self._dtypes[index])

    def digests(self, outputs: list[tf.Tensor]) -> list[Digest]:
        stop_if_cancelled()
        return digests_of_a_call(outputs, self.inputs, self._dtypes, self.before)


def digests_of_a_call(
    outputs: list[tf.Tensor],
    inputs: list[tf.Tensor],
    written: Mapping[int, tf.DType],
    before: Mapping[int, tf.Tensor | np.ndarray],
) -> list[Digest]:
    """Those of its `outputs`, and then of the change in each variable that it has written."""
    changes = [Digest.of(read(inputs[i], dtype), before[i]) for i, dtype in written.items()]
    return [Digest.of(output) for output in outputs] + changes


@contextlib.contextmanager
def borrowing(is_allowed: bool) -> Iterator[None]:
    """Lets `try_out` use the real variables, where nothing else can touch them meanwhile."""
    token = _may_borrow.set(is_allowed)
    try:
        yield
    finally:
        _may_borrow.reset(token)


def is_borrowing() -> bool:
    return _may_borrow.get()


def try_out(
    call: FlatCall,
    inputs: list[tf.Tensor],
    written: Mapping[int, tf.DType],
    changed: Mapping[int, tf.DType] | None = None,
    change: Callable[[tf.Tensor], tf.Tensor] = tf.identity,
) -> tuple[list[tf.Tensor], list[Digest]]:
    """Returns the outputs of `call` and the digests of all that it does, and undoes that.

    It sees the `changed` variables as `change` makes them.
    """
    stop_if_cancelled()
    inputs, changed = list(inputs), changed or {}
    if not is_borrowing():
        for index, dtype in changed.items():
            inputs[index] = new_variable(change(read(inputs[index], dtype)), inputs[index].device)
        copies = Copies(inputs, written)
        outputs = call(copies.inputs)
        return outputs, copies.digests(outputs)
    # XLA and plain update a variable in place only while nothing else refers to its memory.
    saved = {i: np.array(read(inputs[i], dtype)) for i, dtype in {**written, **changed}.items()}
    try:
        for index, dtype in changed.items():
            assign(inputs[index], change(read(inputs[index], dtype)))
        before = {
            i: np.array(read(inputs[i], written[i])) if i in changed else saved[i] for i in written
        }
        outputs = call(inputs)
        return outputs, digests_of_a_call(outputs, inputs, written, before)
    finally:
        try:
            _put_back(inputs, saved)
        finally:
            _put_back(inputs, saved)  # Not even Ctrl-C may leave a variable changed.


def _put_back(inputs: list[tf.Tensor], saved: dict[int, np.ndarray]) -> None:
    for index in list(saved):
        try:
            assign(inputs[index], saved[index])
        except tf.errors.ResourceExhaustedError:
            # Emptying the variable first makes room for its old content.
            assign(inputs[index], saved[index].ravel()[:0])
            assign(inputs[index], saved[index])
        del saved[index]
