"""`outside_compilation`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_xla_guard._trace.markers import marking_outside


class _Outside:
    def __init__(self) -> None:
        self._entered: list[contextlib.AbstractContextManager[None]] = []

    def __enter__(self) -> None:
        self._entered.append(marking_outside())
        self._entered[-1].__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._entered.pop().__exit__(*exception)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def run_outside(*args: Any, **kwargs: Any) -> Any:
            status = tf.__internal__.autograph.control_status_ctx()
            with marking_outside():
                if tf.executing_eagerly():
                    return function(*args, **kwargs)
                converted = tf.__internal__.autograph.tf_convert(function, status, False)
                return converted(*args, **kwargs)

        # AutoGraph converts the user's function, and has no business with this one.
        run_outside.autograph_info__ = None  # type: ignore[attr-defined]
        return run_outside


@tf.autograph.experimental.do_not_convert
def outside_compilation(function: Callable[..., Any] | None = None, /) -> Any:
    """Keep some ops, and their gradients, outside XLA. Without a guard it does nothing.

    ```python
    with outside_compilation():
        y = fragile(x)

    @outside_compilation()
    def fragile(x): ...
    ```
    """
    if function is not None and not callable(function):
        raise TypeError(
            f"`outside_compilation` takes a function or nothing. Received: {function!r}"
        )
    return _Outside() if function is None else _Outside()(function)
