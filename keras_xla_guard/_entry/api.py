"""`guard`, `unguard` and `report`."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from keras_xla_guard._entry import functions, models
from keras_xla_guard._entry.callback import XlaGuard
from keras_xla_guard._options import parse_options
from keras_xla_guard._report.report import Report

_NOT_GIVEN: Any = object()


def guard(target: Any = _NOT_GIVEN, /, **options: Any) -> Any:
    """Run a model's steps, or a function, in XLA as far as that is correct.

    ```python
    model = guard(model)          # the same object; it stays guarded after compile()

    @guard                        # in place of @tf.function
    def train_step(x, y): ...
    ```

    Args:
        target: A Keras model, a function, a `tf.function` or a loaded SavedModel. Without one,
            `guard` returns a decorator.
        **options: See docs/api.md. A function also takes `tf.function`'s `input_signature`,
            `reduce_retracing` and `autograph`.

    Returns:
        The model, or a `tf.function`.
    """
    tracing = functions.take_tracing_arguments(options)
    parsed = parse_options(options)
    if target is _NOT_GIVEN:
        return functools.partial(guard, **options, **tracing)
    if models.is_model(target):
        if tracing:
            raise TypeError(f"`{next(iter(tracing))}` is an option for functions, not for models.")
        models.guard_model(target, parsed)
        return target
    functions.check_is_function(target, "guard")
    return functions.guard_function(target, parsed, tracing)


def unguard(target: Any) -> Any:
    """Undo `guard`, and return `target`. A model follows its own `jit_compile` again."""
    supervisor = functions.supervisor_of(target)
    if supervisor is not None:
        supervisor.reset(dataclasses.replace(supervisor.options, mode="off"))
    elif models.is_model(target):
        models.unguard_model(target)
    elif not callable(target):
        raise TypeError(f"`unguard` takes a Keras model or a function. Received: {target!r}")
    return target


def report(target: Any) -> Report:
    """What runs where so far, and why, for a guarded model or function or an `XlaGuard`."""
    if isinstance(target, XlaGuard):
        return Report(target._state.reports() if target._state else ())
    state = functions.supervisor_of(target) or models.guard_of(target)
    if state is None:
        raise ValueError(
            "`report` takes a guarded model, a guarded function or an XlaGuard callback, and this "
            f"{type(target).__name__} is not guarded. Call `guard` on it and run a step, or use "
            "`explain` for a dry run."
        )
    return Report(state.reports())
