"""Notices when the user's own code reads a size that the trace has left open.

Such code gets None in place of a number, and may take another way without any error.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import tensorflow as tf

# These ask for the size in the graph wherever the trace does not know it.
LIBRARIES = ("tensorflow", "keras", "tf_keras", "keras_hub", "transformers", "keras_xla_guard")
_SHAPES_FILE = tf.TensorShape.as_list.__code__.co_filename
_ABOUT_THE_RANK = ("__init__", "__len__", "__bool__", "rank", "ndims")


@contextlib.contextmanager
def noting_reads_of_open_sizes() -> Iterator[list[str]]:
    """Gives a list of the names of the functions that do so."""
    places: list[str] = []

    def on_call(frame: FrameType, event: str, argument: Any) -> None:
        code = frame.f_code
        if code.co_filename == _SHAPES_FILE and code.co_name not in _ABOUT_THE_RANK:
            caller = frame.f_back
            while caller is not None and ".autograph." in _module_of(caller):
                caller = caller.f_back
            is_users = caller and _module_of(caller).partition(".")[0] not in LIBRARIES
            if caller and is_users and _tells_an_open_size(frame):
                places.append(caller.f_code.co_name.removeprefix("tf__"))

    earlier = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield places
    finally:
        sys.settrace(earlier)


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _tells_an_open_size(frame: FrameType) -> bool:
    shape = frame.f_locals.get("self")
    if not isinstance(shape, tf.TensorShape):
        return False
    if frame.f_code.co_name == "__getitem__":
        with contextlib.suppress(IndexError, TypeError):
            # Whoever looks at a slice of the shape comes here again.
            return shape[frame.f_locals["key"]] is None
    return not shape.is_fully_defined()
