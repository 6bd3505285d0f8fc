"""Guards a Keras model, by supervising the step functions that Keras makes for it."""

from __future__ import annotations

import types
import weakref
from typing import Any

from keras_xla_guard._compat import function_hooks, keras_internals
from keras_xla_guard._diagnose.situations import unsupported_situation
from keras_xla_guard._entry.functions import supervise, supervisor_of
from keras_xla_guard._options import Options
from keras_xla_guard._report.findings import Finding
from keras_xla_guard._report.functions import FunctionReport
from keras_xla_guard._run.supervisor import Supervisor

STEPS = ("train", "test", "predict")


class ModelGuard:
    def __init__(self, options: Options) -> None:
        self.options = options
        # Holds what concerns the whole model, so that it is said once.
        self.general = Supervisor("model", options)
        self.supervisors: dict[str, Supervisor] = {}

    def reports(self) -> tuple[FunctionReport, ...]:
        each = [self.general, *(self.supervisors[s] for s in STEPS if s in self.supervisors)]
        return tuple(report for supervisor in each for report in supervisor.reports())


class _Maker:
    """Stands in for `make_train_function` or a sibling, on one model. Keras saves none of it."""

    def __init__(self, model: Any, step: str, state: ModelGuard) -> None:
        self._model, self._step, self.state = weakref.ref(model), step, state

    def __call__(self, force: bool = False) -> Any:
        model, state = self._model(), self.state
        make = getattr(type(model), f"make_{self._step}_function")
        arguments = [True] if force else []
        reason = unsupported_situation(model)
        if reason:
            if not state.options.is_off:
                state.general.note(Finding("not-applicable", detail=reason))
            return make(model, *arguments)
        with keras_internals.making_functions:
            before = getattr(model, f"{self._step}_function", None)
            with keras_internals.jit_compile_off(model):
                result = make(model, *arguments)
            function = getattr(model, f"{self._step}_function", None)
            if function is not before:
                self._supervise(function, keras_internals.layer_names(model))
        return result

    def _supervise(self, function: Any, layer_names: set[str]) -> None:
        supervisor = Supervisor(self._step, self.state.options, layer_names)
        self.state.supervisors[self._step] = supervisor
        found = _tf_functions_in(function)
        for each in found:
            if supervisor_of(each) is None:
                supervise(each, supervisor)
        if not found:
            detail = "Keras made no tf.function for this step."
            self.state.general.note(Finding("not-applicable", detail=detail))


def _tf_functions_in(function: Any) -> list[Any]:
    """Keras wraps its `tf.function`s in Python closures, differently in each release."""
    reached = {id(function): function}
    pending = [function]
    for current in pending:
        if isinstance(current, function_hooks.FunctionType):
            inner = [current.python_function]
        else:
            inner = [_content(cell) for cell in getattr(current, "__closure__", None) or ()]
        for each in inner:
            is_function = isinstance(each, types.FunctionType | function_hooks.FunctionType)
            if is_function and id(each) not in reached:
                reached[id(each)] = each
                pending.append(each)
    return [each for each in pending if isinstance(each, function_hooks.FunctionType)]


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def is_model(target: Any) -> bool:
    """True also for a layer that mixes in Keras's trainer without being a `keras.Model`."""
    return all(hasattr(type(target), f"make_{step}_function") for step in STEPS)


def guard_of(model: Any) -> ModelGuard | None:
    maker = getattr(model, "__dict__", {}).get("make_train_function")
    return maker.state if isinstance(maker, _Maker) else None


def guard_model(model: Any, options: Options) -> ModelGuard:
    state = guard_of(model)
    if state is None:
        state = ModelGuard(options)
        for step in STEPS:
            # Past Keras's own `__setattr__`, which would track the value.
            object.__setattr__(model, f"make_{step}_function", _Maker(model, step, state))
        _forget_functions(model)
    elif state.options != options:
        state.options = state.general.options = options
        for supervisor in state.supervisors.values():
            supervisor.reset(options)
    return state


def unguard_model(model: Any) -> None:
    if guard_of(model) is not None:
        for step in STEPS:
            del vars(model)[f"make_{step}_function"]
        _forget_functions(model)


def _forget_functions(model: Any) -> None:
    for step in STEPS:
        setattr(model, f"{step}_function", None)
