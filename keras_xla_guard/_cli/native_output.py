"""Keeps what TensorFlow prints away from a command's own output."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator


def start_quietly() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    # Some of TensorFlow's start-up messages ignore the log level.
    with open(os.devnull, "wb") as nowhere, redirected(2, to=nowhere.fileno()):
        import tensorflow as tf

        tf.config.list_physical_devices()


@contextlib.contextmanager
def redirected(descriptor: int, to: int) -> Iterator[None]:
    """Also for what C++ writes, such as a model's `tf.print`."""
    before = os.dup(descriptor)
    os.dup2(to, descriptor)
    try:
        yield
    finally:
        os.dup2(before, descriptor)
        os.close(before)
