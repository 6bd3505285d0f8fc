"""Runs a step in plain TensorFlow."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from keras_xla_guard._compat.tf_internals import FlatCall
from keras_xla_guard._executors.interface import Steps


class Plain:
    def __init__(
        self, call: FlatCall, on_error: Callable[[tf.errors.OpError], object] = bool
    ) -> None:
        """`on_error` may add to the message of an error that the step raises."""
        self._call, self._on_error = call, on_error

    def run(self, steps: Steps) -> int:
        try:
            steps.results.append(self._call(steps.inputs))
        except tf.errors.OpError as error:
            steps.error = error
            self._on_error(error)
            raise
        return 1
