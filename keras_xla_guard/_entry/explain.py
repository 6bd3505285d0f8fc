"""`explain`."""

from __future__ import annotations

import contextlib
import dataclasses
import random
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from keras_xla_guard._compat import keras_adapters
from keras_xla_guard._diagnose.situations import unsupported_situation
from keras_xla_guard._entry import functions, models
from keras_xla_guard._explain import batches, steps
from keras_xla_guard._explain.devices import parse_device
from keras_xla_guard._explain.dry_run import dry_run, without_a_plan
from keras_xla_guard._options import FunctionOptions, Options, listing_options, parse_options
from keras_xla_guard._report.findings import Finding
from keras_xla_guard._report.report import Report

if TYPE_CHECKING:
    from typing_extensions import Unpack


@listing_options
def explain(
    target: Any,
    /,
    *example_inputs: Any,
    device: str | None = None,
    step: str | None = None,
    **options: Unpack[FunctionOptions],
) -> Report:
    """What XLA would make of a step, from a dry run: no weight, seed or iterator moves.

    ```python
    print(explain(model, x))                  # the prediction step
    print(explain(model, x, y))               # the training step
    explain(model, x, y, device="GPU").save_html("report.html")
    ```

    Args:
        target: A Keras model, a function, a `tf.function` or a function of a loaded SavedModel.
        *example_inputs: For a model, one batch: `x`, or `x, y`, or `x, y, sample_weight`. Or a
            dataset, whose first batch is read. For a function, its arguments.
        device: `"CPU"` or `"GPU"`. This machine need not have it.
        step: `"train"`, `"test"` or `"predict"`, where the inputs do not say which is meant.
        **options: As for `guard`. Those of a guarded target are the defaults. The plan is
            always that of `mode="xla"`.
    """
    given = dict(options)
    tracing = functions.take_tracing_arguments(given)
    parsed = dataclasses.replace(options_for(target, given), mode="xla")
    device = parse_device(device)
    if not tf.executing_eagerly():
        raise RuntimeError("`explain` cannot be called inside a `tf.function`.")
    if models.is_model(target):
        functions.refuse_tracing_arguments(tracing)
        return _explain_model(target, example_inputs, step, device, parsed)
    functions.check_is_function(target, "explain", ", x")
    if step is not None:
        raise TypeError("`step` is an option for models, not for functions.")
    described = functions.step_of(target)
    reason = unsupported_situation()
    if reason:
        return without_a_plan(described, Finding("not-applicable", detail=reason))
    with keeping_python_seeds(target):
        return dry_run(
            described, steps.trace_function(target, example_inputs, tracing), device, parsed
        )


def options_for(target: Any, given: dict[str, Any]) -> Options:
    """Those of a guarded target are the defaults."""
    parsed = parse_options(given)
    state = functions.guard_of(target) or models.guard_of(target)
    changes = {name: getattr(parsed, name) for name in given}
    return dataclasses.replace(state.options if state else parsed, **changes)


def _explain_model(
    model: Any, examples: tuple[Any, ...], step: str | None, device: str | None, options: Options
) -> Report:
    if not 1 <= len(examples) <= 3:
        raise TypeError(
            "`explain` needs one example batch for a model: `explain(model, x)` for prediction, "
            f"or `explain(model, x, y)` for training. Received {len(examples)} inputs."
        )
    with keeping_python_seeds(model):
        batch = batches.one_batch(model, examples)
    is_compiled = keras_adapters.adapter_for(model).is_compiled(model)
    if step is None:
        # A dataset or a preprocessor may bring the labels.
        step = "train" if len(examples) > 1 or (len(batch) > 1 and is_compiled) else "predict"
    if step not in models.STEPS:
        raise ValueError(f'`step` must be "train", "test" or "predict". Received: step={step!r}')
    if step != "predict" and not is_compiled:
        raise ValueError(
            f"The model is not compiled, so it has no {step} step. Call `model.compile(...)` "
            "first, or pass `x` alone to explain prediction. Several inputs go in one list: "
            "`explain(model, [a, b])`."
        )
    reason = unsupported_situation(model)
    if reason:
        return without_a_plan(models.step_of(model, step), Finding("not-applicable", detail=reason))
    with keeping_python_seeds(model):
        traced = steps.trace_model(model, step, batch)
        return dry_run(models.step_of(model, step), traced, device, options)


@contextlib.contextmanager
def keeping_python_seeds(target: Any) -> Iterator[None]:
    """Tracing runs the user's Python code, which may draw numbers."""
    # What building draws stays drawn, or the next model would start from the same weights.
    was_built = getattr(target, "built", True)
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        if was_built:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
