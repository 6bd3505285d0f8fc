"""Puts a `tf.function` under a supervisor."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from keras_xla_guard._compat import function_hooks, tf_internals
from keras_xla_guard._compat.shortcuts import Shortcuts
from keras_xla_guard._diagnose.situations import unsupported_situation
from keras_xla_guard._options import Options
from keras_xla_guard._report.findings import Finding
from keras_xla_guard._report.report import StrictModeError
from keras_xla_guard._run import user_errors
from keras_xla_guard._run.supervisor import Supervisor
from keras_xla_guard._trace import layers, markers, strategies

_SUPERVISOR = "_xla_guard_supervisor"


def supervisor_of(function: Any) -> Supervisor | None:
    is_function = isinstance(function, function_hooks.FunctionType)
    return vars(function).get(_SUPERVISOR) if is_function else None


def take_tracing_arguments(options: dict[str, Any]) -> dict[str, Any]:
    """Removes those of `tf.function` from `options`, and returns them."""
    names = ("input_signature", "reduce_retracing", "autograph")
    return {name: options.pop(name) for name in names if name in options}


def check_is_function(target: Any, entry: str, other_arguments: str = "") -> None:
    """`entry` and `other_arguments` word the call that the error suggests."""
    if hasattr(target, "signatures") and not callable(target):
        raise TypeError(
            f"This SavedModel cannot be called. {entry.capitalize()} one of its functions, as in "
            f"`{entry}(loaded.serve{other_arguments})` or "
            f"`{entry}(loaded.signatures['serving_default']{other_arguments})`."
        )
    if not callable(target) or isinstance(target, type):
        raise TypeError(f"`{entry}` takes a Keras model or a function. Received: {target!r}")


def function_name(function: Any) -> str:
    name = getattr(function, "__name__", None) or type(function).__name__
    is_loaded = name == "restored_function_body" or hasattr(function, "structured_input_signature")
    return "loaded function" if is_loaded else name


def guard_function(function: Any, options: Options, tracing: dict[str, Any]) -> Any:
    """`tracing` holds arguments of `tf.function`."""
    supervisor = supervisor_of(function)
    if supervisor is not None and not tracing:
        if supervisor.options != options:
            supervisor.reset(options)
        return function
    name = function_name(function)
    if function_hooks.has_python_source(function):
        tracing = {**function_hooks.function_arguments(function), **tracing}
        function = function.python_function
    elif isinstance(function, tf.types.experimental.Callable):
        function = _calling(function)
    guarded = tf.function(function, **tracing)
    supervise(guarded, Supervisor(name, options))
    return guarded


def _calling(function: Any) -> Callable[..., Any]:
    def restored_function(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return restored_function


def supervise(function: Any, supervisor: Supervisor) -> None:
    """Hook this one `tf.function` object, and the copies that TensorFlow makes of it."""
    setattr(function, _SUPERVISOR, supervisor)
    if tf_internals.MISSING:
        supervisor.note(Finding("not-applicable", detail=unsupported_situation()))
        return
    copies = functools.partial(supervise, supervisor=supervisor)
    try:
        function_hooks.check_hookable(function)
        function_hooks.around_tracing(function, layers.noting_layers)
        shortcuts = Shortcuts(function)
        function_hooks.around_calls(function, functools.partial(_watching, supervisor, shortcuts))
        function_hooks.on_each_trace(function, lambda _: shortcuts.forget())
        function_hooks.on_each_trace(function, functools.partial(_redirect, supervisor.runner_for))
        function_hooks.on_each_method(function, copies)
        function_hooks.on_each_clone(function, copies)
    except (AttributeError, ImportError, TypeError) as error:
        detail = f"TensorFlow {tf.__version__} has moved something that the guard needs ({error})."
        supervisor.note(Finding("not-applicable", detail=detail))


def _redirect(runner_for: Callable[..., Any], concrete: Any) -> None:
    function_hooks.redirect_eager_calls(concrete, runner_for)


def _watching(
    supervisor: Supervisor, shortcuts: Shortcuts, call: Callable[..., Any]
) -> Callable[..., Any]:
    def watched_call(*args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly():
            with _inside_another_function(supervisor):
                return call(*args, **kwargs)
        try:
            return (call if supervisor.options.is_off else shortcuts)(*args, **kwargs)
        except (StrictModeError, StopIteration, tf.errors.OpError):
            raise
        except Exception as error:
            if not supervisor.options.is_off:
                user_errors.clear_xla_of_tracing(error)
            raise

    return watched_call


@contextlib.contextmanager
def _inside_another_function(supervisor: Supervisor) -> Iterator[None]:
    """A call from an unguarded `tf.function` is compiled when that function runs."""
    is_taken_care_of = layers.is_noting_layers() or tf_internals.is_tracing_for_xla()
    if is_taken_care_of or supervisor.options.is_off:
        yield
        return
    strategies.note_strategy(tf.compat.v1.get_default_graph())
    runner_for = functools.partial(supervisor.runner_for, only_marked=True)
    function_hooks.on_enclosing_trace(functools.partial(_redirect, runner_for))
    with tf.name_scope(markers.INSIDE):
        yield
