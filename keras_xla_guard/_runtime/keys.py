"""What selects the session of a call, and the executor within that session."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from keras_xla_guard._compat import tf_internals
from keras_xla_guard._compat.function_hooks import TracedFunction
from keras_xla_guard._trial.history import Signature


class Setting(NamedTuple):
    """What a plan depends on, besides the trace."""

    is_deterministic: bool
    device_scope: str
    # Of the variables among the arguments.
    variable_devices: tuple[str, ...]
    has_a_variable_twice: bool


def unsized_places(function: TracedFunction) -> list[int]:
    """Those of the inputs whose shapes make up a call's signature."""
    return [
        index
        for index, tensor in enumerate(function.graph.inputs)
        if tensor.dtype not in (tf.resource, tf.variant) and not tensor.shape.is_fully_defined()
    ]


class Keys:
    def __init__(
        self,
        function: TracedFunction,
        inputs: list[tf.Tensor],
        bucket_of: Callable[[Signature], Signature] | None = None,
    ) -> None:
        """`inputs` are those of the first call. Calls that are padded go by their bucket."""
        traced, count = function.graph.inputs, function.argument_count
        self._unsized, self._bucket_of = unsized_places(function), bucket_of
        handles = [index for index, tensor in enumerate(traced) if tensor.dtype == tf.resource]
        self._passed = [index for index in handles if index < count]
        captured = [tf_internals.resource_identity(inputs[i]) for i in handles if i >= count]
        self._captured = frozenset(captured)
        self._captures_one_twice = len(self._captured) < len(captured)

    def of(self, inputs: list[tf.Tensor]) -> tuple[Setting, Signature]:
        devices: tuple[str, ...] = ()
        has_one_twice = self._captures_one_twice
        if self._passed:
            devices = tuple([inputs[index].device for index in self._passed])
            passed = {tf_internals.resource_identity(inputs[index]) for index in self._passed}
            has_one_twice |= len(passed - self._captured) < len(devices)
        scope = tf_internals.device_scope()
        setting = Setting(tf_internals.is_deterministic(), scope, devices, has_one_twice)
        signature = tuple([tf_internals.shape_tuple(inputs[index]) for index in self._unsized])
        return setting, self._bucket_of(signature) if self._bucket_of else signature
