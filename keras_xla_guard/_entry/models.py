"""Guards a Keras model, by hooking the step functions that Keras makes for it."""

from __future__ import annotations

import weakref
from typing import Any

from keras_xla_guard._compat import keras_internals
from keras_xla_guard._diagnose.situations import unsupported_situation
from keras_xla_guard._entry import functions, jobs
from keras_xla_guard._options import Options
from keras_xla_guard._report.findings import Finding
from keras_xla_guard._report.functions import FunctionReport, StepKind
from keras_xla_guard._run.guarded_function import GuardedFunction
from keras_xla_guard._run.step import Step, Unguarded

STEPS = ("train", "test", "predict")


class ModelGuard:
    def __init__(self, options: Options) -> None:
        self.options = options
        # Holds what concerns the whole model, so that it is said once.
        self.general = GuardedFunction(Step(StepKind.MODEL, "model"), options)
        self.steps: dict[str, GuardedFunction] = {}
        self.defects: set[Finding] = set()

    def end_job(self) -> None:
        for guard in list(self.steps.values()):
            guard.end_job()

    def reports(self) -> tuple[FunctionReport, ...]:
        each = [self.general, *(self.steps[step] for step in STEPS if step in self.steps)]
        return tuple(report for guard in each for report in guard.reports())


def step_of(model: Any, name: str) -> Step:
    layer_names = keras_internals.layer_names(model)
    unguarded = Unguarded.SWITCHED_OFF if keras_internals.asked_for_xla(model) else Unguarded.PLAIN
    unguarded = Unguarded.XLA if model.jit_compile else unguarded
    return Step(StepKind(name), name, unguarded, layer_names, jobs.outlook)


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
        jobs.at_end_of_job(model, state.end_job)
        with keras_internals.making_functions:
            before = getattr(model, f"{self._step}_function", None)
            with keras_internals.jit_compile_off(model):
                result = make(model, *arguments)
            function = getattr(model, f"{self._step}_function", None)
            if function is not before:
                self._attach(function, step_of(model, self._step))
        return result

    def _attach(self, function: Any, step: Step) -> None:
        guard = GuardedFunction(step, self.state.options, self.state.defects)
        self.state.steps[self._step] = guard
        found = keras_internals.tf_functions_in(function)
        for each in found:
            if functions.guard_of(each) is None:
                functions.attach(each, guard)
        if not found:
            detail = "Keras made no tf.function for this step."
            self.state.general.note(Finding("not-applicable", detail=detail))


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
        for guard in state.steps.values():
            guard.reset(options)
    return state


def unguard_model(model: Any) -> None:
    if guard_of(model) is not None:
        for step in STEPS:
            del vars(model)[f"make_{step}_function"]
        _forget_functions(model)


def _forget_functions(model: Any) -> None:
    for step in STEPS:
        setattr(model, f"{step}_function", None)
