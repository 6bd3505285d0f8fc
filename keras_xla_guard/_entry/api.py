"""`guard`, `unguard` and `report`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, overload

from keras_xla_guard._entry import functions, generation, models
from keras_xla_guard._entry.callback import XlaGuard
from keras_xla_guard._options import FunctionOptions, listing_options, parse_options
from keras_xla_guard._report.report import Report

if TYPE_CHECKING:
    from typing_extensions import Unpack

_NOT_GIVEN: Any = object()
# A model, or a function with its parameters and its result.
Target = TypeVar("Target", bound=Callable[..., Any])


@overload
def guard(target: Target, /, **options: Unpack[FunctionOptions]) -> Target: ...


@overload
def guard(**options: Unpack[FunctionOptions]) -> Callable[[Target], Target]: ...


@listing_options
def guard(target: Any = _NOT_GIVEN, /, **options: Any) -> Any:
    """Run a model's steps, or a function, in XLA as far as that is correct.

    ```python
    model = guard(model)          # the same object; it stays guarded after compile()

    @guard                        # in place of @tf.function
    def train_step(x, y): ...
    ```

    Args:
        target: A Keras model or its `generate`, a function, a `tf.function` or a loaded
            SavedModel. Without one, `guard` returns a decorator.
        **options: See docs/api.md. A function also takes `tf.function`'s `input_signature`,
            `reduce_retracing` and `autograph`.

    Returns:
        The model, a function to call in place of `generate`, or a `tf.function`.
    """
    tracing = functions.take_tracing_arguments(options)
    parsed = parse_options(options)
    if target is _NOT_GIVEN:
        return functools.partial(guard, **options, **tracing)
    if models.is_model(target):
        functions.refuse_tracing_arguments(tracing)
        models.guard_model(target, parsed)
    elif (model := models.generating_model(target)) is not None:
        functions.refuse_tracing_arguments(tracing)
        models.guard_model(model, parsed, [models.GENERATE])
    elif generation.is_eager_generate(target):
        functions.refuse_tracing_arguments(tracing)
        return generation.GuardedGenerate(target, parsed)
    elif isinstance(target, generation.GuardedGenerate):
        functions.refuse_tracing_arguments(tracing)
        functions.guard_function(target.function, parsed, {})
    else:
        functions.check_is_function(target, "guard")
        if parsed.trace_calls:
            raise TypeError("`trace_calls` is an option for models. A function is always traced.")
        return functions.guard_function(target, parsed, tracing)
    return target


def unguard(target: Target) -> Target:
    """Undo `guard`, and return `target`. A model follows its own `jit_compile` again."""
    guarded = functions.guard_of(generation.function_of(target))
    if guarded is not None:
        guarded.reset(dataclasses.replace(guarded.options, mode="off"))
    elif models.is_model(target):
        models.unguard_model(target)
    elif (model := models.generating_model(target)) is not None:
        models.unguard_model(model, [models.GENERATE])
    elif not callable(target):
        raise TypeError(f"`unguard` takes a Keras model or a function. Received: {target!r}")
    return target


def report(target: Any) -> Report:
    """What runs where so far, and why, for a guarded model or function or an `XlaGuard`."""
    if isinstance(target, XlaGuard):
        return Report(target.reports())
    state = functions.guard_of(generation.function_of(target)) or models.guard_of(target)
    state = state or models.guard_of(models.generating_model(target))
    if state is None:
        raise ValueError(
            "`report` takes a guarded model, a guarded function or an XlaGuard callback, and this "
            f"{type(target).__name__} is not guarded. Call `guard` on it and run a step, or use "
            "`explain` for a dry run."
        )
    return Report(state.reports())
