"""Guards a Keras model, by hooking the step functions that Keras makes for it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

from keras_xla_guard._compat import function_hooks, keras_adapters, keras_internals
from keras_xla_guard._diagnose.situations import unsupported_situation
from keras_xla_guard._entry import batch_hooks, feeding, functions, jobs
from keras_xla_guard._options import Options
from keras_xla_guard._report.findings import Finding
from keras_xla_guard._report.functions import FunctionReport, StepKind
from keras_xla_guard._run.guarded_function import GuardedFunction
from keras_xla_guard._run.step import Step, Unguarded

STEPS = ("train", "test", "predict")
# keras-hub's models make one more function, in the same way.
GENERATE = "generate"
_EVERY_STEP = (*STEPS, GENERATE)


class ModelGuard:
    def __init__(self, options: Options) -> None:
        self.options = options
        # Holds what concerns the whole model, so that it is said once.
        self.general = GuardedFunction(Step(StepKind.MODEL, "model"), options)
        self.steps: dict[str, GuardedFunction] = {}
        # For each step, how many earlier traces have drawn from its seeded streams.
        self.seed_shifts: dict[str, int] = {}
        self.defects: set[Finding] = set()
        # May refuse the model, once its training step is traced and so its layers are built.
        self.check_before_training: Callable[[Any], None] | None = None

    def end_job(self) -> None:
        for guard in list(self.steps.values()):
            guard.end_job()

    def reports(self) -> tuple[FunctionReport, ...]:
        each = [self.general, *(self.steps[step] for step in _EVERY_STEP if step in self.steps)]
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
                shift = state.seed_shifts.pop(self._step, 0)
                self._attach(
                    function, dataclasses.replace(step_of(model, self._step), seed_shift=shift)
                )
                fed = feeding.fed_directly(function, model, state.steps[self._step])
                if fed is not function:
                    setattr(model, f"{self._step}_function", fed)
        if (loop := keras_internals.calling_loop()) is not None and not state.options.is_off:
            function = getattr(model, f"{self._step}_function", None)
            feeding.serve(loop, function, batch_hooks.skip_unused(loop))
        return result

    def _attach(self, function: Any, step: Step) -> None:
        guard = GuardedFunction(step, self.state.options, self.state.defects)
        self.state.steps[self._step] = guard
        found = keras_internals.tf_functions_in(function)
        for each in found:
            if functions.guard_of(each) is None:
                functions.attach(each, guard)
                function_hooks.around_tracing(each, self._tracing, guard.note)
        if not found:
            detail = "Keras made no tf.function for this step."
            self.state.general.note(Finding("not-applicable", detail=detail))

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        model, check = self._model(), self.state.check_before_training
        is_late = keras_adapters.adapter_for(model).reads_jit_compile_late
        with keras_internals.jit_compile_off(model) if is_late else contextlib.nullcontext():
            yield
        if check is not None and self._step == "train":
            check(model)


def is_model(target: Any) -> bool:
    """True also for a layer that mixes in Keras's trainer without being a `keras.Model`."""
    return all(map(functools.partial(_can_make, target), STEPS))


def _can_make(model: Any, step: str) -> bool:
    return hasattr(type(model), f"make_{step}_function")


def generating_model(target: Any) -> Any:
    """The model, if `target` is a `generate` method that makes its own step function, or None."""
    model = getattr(target, "__self__", None)
    is_generate = _can_make(model, GENERATE) and getattr(target, "__name__", "") == GENERATE
    return model if is_generate and is_model(model) else None


def _makers(model: Any) -> dict[str, _Maker]:
    own = getattr(model, "__dict__", {})
    found = {step: own.get(f"make_{step}_function") for step in _EVERY_STEP}
    return {step: each for step, each in found.items() if isinstance(each, _Maker)}


def guard_of(model: Any) -> ModelGuard | None:
    return next((maker.state for maker in _makers(model).values()), None)


def guard_model(model: Any, options: Options, steps: Collection[str] = _EVERY_STEP) -> ModelGuard:
    state = guard_of(model) or ModelGuard(options)
    for step in set(steps).difference(_makers(model)):
        if _can_make(model, step):
            # Past Keras's own `__setattr__`, which would track the value.
            object.__setattr__(model, f"make_{step}_function", _Maker(model, step, state))
            _take_over(model, step, state)
    if state.options != options:
        state.options = state.general.options = options
        for guard in state.steps.values():
            guard.reset(options)
    if _generates_in_python(model) and not options.is_off:
        state.general.note(Finding("generate-not-covered"))
    return state


def _take_over(model: Any, step: str, state: ModelGuard) -> None:
    """Has Keras make the step's function anew, unless that would restart its random streams."""
    function = getattr(model, f"{step}_function", None)
    found = keras_internals.tf_functions_in(feeding.keras_function(function))
    earlier = next(filter(None, map(functions.guard_of, found)), None)
    if earlier is not None and any(map(functions.shortcuts_of, found)):
        state.steps[step] = earlier
        earlier.reset(state.options)
        return
    if not model.jit_compile and any(map(functions.has_seeded_streams, found)):
        if state.options.mode in ("auto", "off"):
            state.steps[step] = GuardedFunction(step_of(model, step), state.options)
            functions.keep_streams(found[0], state.steps[step])
            return
        state.seed_shifts[step] = 1
    setattr(model, f"{step}_function", None)


def _generates_in_python(model: Any) -> bool:
    """Every Hugging Face model has the method, and says whether it works."""
    has_method = callable(getattr(type(model), GENERATE, None)) and not _can_make(model, GENERATE)
    return has_method and hasattr(model, "can_generate") and model.can_generate()


def unguard_model(model: Any, steps: Collection[str] = _EVERY_STEP) -> None:
    for step in set(steps).intersection(_makers(model)):
        guard = vars(model).pop(f"make_{step}_function").state.steps.get(step)
        function = feeding.keras_function(getattr(model, f"{step}_function", None))
        is_seeded = any(
            map(functions.has_seeded_streams, keras_internals.tf_functions_in(function))
        )
        # A new trace would draw the same numbers again, so this one runs plain until `compile`.
        if guard is not None and is_seeded and not model.jit_compile:
            guard.reset(dataclasses.replace(guard.options, mode="off"))
        else:
            function = None
        setattr(model, f"{step}_function", function)
