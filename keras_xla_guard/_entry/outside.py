"""`outside_compilation`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

import tensorflow as tf

from keras_xla_guard._compat import tf_internals
from keras_xla_guard._trace.markers import marking_outside

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class _Outside:
    def __init__(self) -> None:
        self._entered: list[contextlib.AbstractContextManager[None]] = []

    def __enter__(self) -> None:
        self._entered.append(marking_outside())
        self._entered[-1].__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._entered.pop().__exit__(*exception)

    def __call__(self, function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @functools.wraps(function)
        def run_outside(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            with marking_outside():
                if tf.executing_eagerly():
                    return function(*args, **kwargs)
                return tf_internals.converted_by_autograph(function)(*args, **kwargs)

        # AutoGraph converts the user's function, and has no business with this one.
        tf_internals.hide_from_autograph(run_outside)
        return run_outside


@overload
def outside_compilation() -> _Outside: ...


@overload
def outside_compilation(
    function: Callable[Arguments, Result], /
) -> Callable[Arguments, Result]: ...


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
