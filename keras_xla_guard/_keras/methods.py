"""A guarded model's `fit`, `evaluate` and `predict`, and the bridge into a call of Keras's own."""

from __future__ import annotations

import dataclasses
import functools
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_xla_guard._compat import keras_internals
from keras_xla_guard._faults import contain
from keras_xla_guard._keras import predictions, sources
from keras_xla_guard._keras.driver import StepDriver
from keras_xla_guard._keras.generations import generation_of
from keras_xla_guard._keras.jobs import MODES, Job
from keras_xla_guard._report.findings import Finding
from keras_xla_guard._report.time_spent import Account

Note = Callable[[Finding], object]


@dataclasses.dataclass
class Call:
    """What a loop has set up by the time that it asks for its step function."""

    model: Any
    mode: str
    data: Any = None
    callbacks: Any = None
    job: Job | None = None
    # Each object that the loop has made to count batches. A later one is the validation's.
    data_made: list[Any] = dataclasses.field(default_factory=list)


class _Calls(threading.local):
    def __init__(self) -> None:
        # Innermost last, since a callback or a generator may start another loop.
        self.stack: list[Call] = []

    def __reduce__(self) -> str:
        """A pickled method refers to the one instance by its name."""
        return "_calls"


_calls = _Calls()


def guarded_method(model: Any, name: str, guard_of: Callable[[Any], Any]) -> Any:
    """What stands in for the method on this one model.

    It looks the model's guard up in each call, so that it can be pickled with a copy of the model.
    """

    @functools.wraps(getattr(type(model), name))
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        run, call, guard = getattr(type(self), name), Call(self, MODES[name]), None
        try:
            guard = guard_of(self)
            if guard and guard.applies_to(self):
                run = _with_the_guards_parts(run, call, args, kwargs)
        except Exception as error:
            contain(error, guard.general.note if guard else bool)
        _calls.stack.append(call)
        try:
            return run(self, *args, **kwargs)
        finally:
            _calls.stack.pop()
            try:
                if call.job is not None:
                    call.job.end()
            except Exception as error:
                contain(error, call.job.note if call.job else bool)

    method.is_guards = True  # type: ignore[attr-defined]
    return types.MethodType(method, model)


def _with_the_guards_parts(method: Any, call: Call, args: Any, kwargs: Any) -> Any:
    """Keras's own `method`, with other classes behind some of its names. Nothing is patched."""
    body = keras_internals.keras_loop_behind(method)
    if body is None:
        return method
    names, own = body.__globals__, {}
    if not why_not_driven(call.model, call.mode):
        own.update(_parts_for_driving(body, call, args, kwargs))
    if call.mode == "predict":
        own.update(predictions.replacements(names, functools.partial(_expected_results, call)))
    if not own:
        return method
    return names["traceback_utils"].filter_traceback(keras_internals.with_globals(body, own))


def _parts_for_driving(body: Any, call: Call, args: Any, kwargs: Any) -> dict[str, Any]:
    generation, names = generation_of(call.model), body.__globals__
    own = generation.replacements(names, call.data_made.append)
    lists, place = names["callbacks_module"], body.__code__.co_varnames.index("callbacks") - 1
    given = args[place] if place < len(args) else kwargs.get("callbacks")
    if isinstance(given, lists.CallbackList):
        call.callbacks = given
    else:
        own["callbacks_module"] = _noting_lists(lists)
    if kwargs.get("_use_cached_eval_dataset"):
        call.data = getattr(call.model, generation.validation_attribute, None)
    return own


def _expected_results(call: Call) -> int:
    """How often the loop will call its step function, or 0 if that is not known."""
    generation = generation_of(call.model)
    batches = None if call.data is None else generation.batch_count(call.data)
    return -(-(batches or 0) // generation.adapter.steps_per_execution(call.model))


@functools.cache
def _noting_lists(module: Any) -> Any:
    class CallbackList:
        """Makes Keras's own list, and notes it."""

        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            made = _calls.stack[-1].callbacks = module.CallbackList(*args, **kwargs)
            return made

    return types.SimpleNamespace(CallbackList=CallbackList)


def why_not_driven(model: Any, mode: str) -> str:
    """Why Keras's own function has to run the steps of a job, as a sentence, or else ""."""
    if model._distribute_strategy if hasattr(model, "_distribute_strategy") else None:
        return "The model runs under a tf.distribute strategy."
    if tf.distribute.has_strategy() or getattr(model, "_distribution_strategy", None):
        return "The model runs under a tf.distribute strategy."
    is_tuned = getattr(model, "autotune_steps_per_execution", False)
    if is_tuned or generation_of(model).adapter.steps_per_execution(model) != 1:
        return "The model has its own steps_per_execution."
    function, make = (
        getattr(model, f"{mode}_function"),
        getattr(type(model), f"make_{mode}_function"),
    )
    is_replaced = function is not None and not isinstance(function, StepDriver)
    if is_replaced or not keras_internals.is_trainer_file(make.__code__.co_filename):
        return f"The model has its own {mode}_function, or had traced it before it was guarded."
    return ""


def call_that_asks(model: Any, mode: str, depth: int) -> Call | None:
    """The loop that is asking for its step function, from `depth` frames above the caller."""
    call = _calls.stack[-1] if _calls.stack else None
    if call is not None and (call.model, call.mode, call.job) == (model, mode, None):
        if call.data is None and call.data_made:
            call.data = call.data_made[0]
        if call.data is not None and call.callbacks is not None:
            return call
        return _bridge(call, sys._getframe(depth + 1))
    return _bridge(Call(model, mode), sys._getframe(depth + 1))


def _bridge(call: Call, frame: Any) -> Call | None:
    """Reads what it needs off Keras's running method, where that was not called through the guard.

    That is so for the `fit` in which `XlaGuard()` first arrives, and behind a subclass's own `fit`.
    """
    if frame.f_code.co_name == "_get_test_function_runner":  # Keras 2 asks through this helper.
        frame = frame.f_back
    is_a_loop = MODES.get(frame.f_code.co_name) == call.mode
    if not (is_a_loop and keras_internals.is_trainer_file(frame.f_code.co_filename)):
        return None
    names = frame.f_locals
    call.data, call.callbacks = names[generation_of(call.model).data_variable], names["callbacks"]
    return call


def start_job(call: Call, note: Note, account: Account) -> Job:
    model, mode, generation = call.model, call.mode, generation_of(call.model)
    job = call.job = Job(model, mode, call.data, call.callbacks, generation, note, account)
    job.why_not_driven = why_not_driven(model, mode)
    dataset = getattr(call.data, generation.dataset_attribute, None)
    source = dataset if isinstance(dataset, sources.Source) else None
    if source is None and not job.why_not_driven:
        source = generation.source_of(call.data)
        job.why_not_driven = "" if source else "The batches are ragged or sparse, or hold a None."
    if source is not None:
        job.is_driven = lambda: isinstance(getattr(model, f"{mode}_function"), StepDriver)
        sources.adopt(source, job)
        setattr(call.data, generation.dataset_attribute, source)
    job.start()
    return job
