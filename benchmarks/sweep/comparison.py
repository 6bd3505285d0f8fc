"""Trains one subject plain and guarded from one seed, and compares the two."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import keras
import numpy as np

from benchmarks.sweep.recipe import Job, NoRecipe
from benchmarks.sweep.results import Result
from benchmarks.sweep.subjects import Subject
from keras_xla_guard import guard, report

_RELATIVE, _ABSOLUTE = 1e-3, 1e-6
_DEEP_RELATIVE = {"loss": 1e-3, "update": 1e-2}
_NUDGE, _NOISE_FACTOR = 1e-6, 10
TOLERANCES = (
    f"Each loss, metric and variable's update must be within {_RELATIVE:g} of plain's norm, plus "
    f"{_ABSOLUTE:g}; integers must be equal. An application's loss must be within "
    f"{_DEEP_RELATIVE['loss']:g}, and its whole update within {_DEEP_RELATIVE['update']:g}, or "
    f"else within {_NOISE_FACTOR} times plain's own change when its input moves by {_NUDGE:g} of "
    "itself."
)

Outcome = dict[str, np.ndarray]


def compare(subject: Subject, ran_plain: Callable[[], None]) -> Result:
    try:
        build, plain, note = _train_plain(subject)
    except NoRecipe as error:
        return Result("no-recipe", str(error))
    except Exception as error:
        return Result("not-plain", _in_brief(error))
    ran_plain()
    try:
        model, guarded = _train(build, is_guarded=True)
    except Exception as error:
        return Result("disagrees", f"only the guarded run raises {_in_brief(error)}")
    if subject.group == "applications":
        agrees, note = _compare_deep(guarded, plain, build)
    else:
        differences = _differences(guarded, plain)
        agrees, note = not differences, "; ".join(differences[:3]) or note
    found = report(model)
    return Result(
        "agrees" if agrees else "disagrees",
        note,
        sum(function.ops_in_xla for function in found.functions),
        sum(function.ops_outside for function in found.functions),
        [
            dict(id=f.id, op=f.op, outcome=f.kind.outcome, what_happened=f.what_happened)
            for f in found.findings
        ],
    )


def _train_plain(subject: Subject) -> tuple[Callable[[], Job], Outcome, str]:
    build, note = subject.build, ""
    try:
        _, outcome = _train(build)
    except LookupError as error:
        # TensorFlow's error for an op with no gradient. Such a layer can still come first.
        if subject.group != "layers" or "gradient" not in str(error):
            raise
        build = functools.partial(build, differentiate=False)
        _, outcome = _train(build)
        note = "plain has no gradient for its input, so it was trained as the first layer"
    if not all(np.isfinite(value).all() for value in outcome.values()):
        raise ArithmeticError("plain's results are not finite")
    return build, outcome, note


def _train(build: Callable[[], Job], is_guarded: bool = False) -> tuple[keras.Model, Outcome]:
    keras.utils.set_random_seed(0)
    job = build()
    model = job.model
    model.compile(job.optimizer, job.loss, metrics=job.metrics, jit_compile=False)
    if is_guarded:
        guard(model, mode="xla", verbose=0)
    before = [np.array(variable.numpy()) for variable in model.variables]
    variables = list(model.variables)
    outcome = {}
    for step, (x, y) in enumerate(job.batches, 1):
        for name, value in model.train_on_batch(x, y, return_dict=True).items():
            outcome[f"step {step} {name}"] = np.asarray(value)
    trainable = {id(variable) for variable in model.trainable_variables}
    for index, (variable, old) in enumerate(zip(variables, before, strict=True)):
        kind = "update" if id(variable) in trainable else "state"
        outcome[f"{kind} of variable {index}"] = variable.numpy() - old
    for index, variable in enumerate(model.optimizer.variables + model.metrics_variables):
        outcome[f"optimizer or metric state {index}"] = np.asarray(variable.numpy())
    return model, outcome


def _differences(guarded: Outcome, plain: Outcome) -> list[str]:
    if guarded.keys() != plain.keys():
        return [f"only one run has {sorted(guarded.keys() ^ plain.keys())}"]
    found = []
    for name, want in plain.items():
        got = guarded[name]
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            found.append(f"{name} has another shape or dtype")
            continue
        error, size = _norm(got.astype("float64") - want), _norm(want)
        allowed = _RELATIVE * size + _ABSOLUTE if want.dtype.kind == "f" else 0
        if not error <= allowed:
            found.append(f"{name} is off by {error:.2g}, in a norm of {size:.2g}")
    return found


def _compare_deep(guarded: Outcome, plain: Outcome, build: Callable[[], Job]) -> tuple[bool, str]:
    errors, allowed = _relative_errors(guarded, plain), _DEEP_RELATIVE
    note = f"loss off by {errors['loss']:.1e}, update by {errors['update']:.1e}"
    if not all(errors[part] <= allowed[part] for part in errors):
        # Batch normalization over two values amplifies rounding, so measure by how much.
        noise = _relative_errors(_train(lambda: _nudged(build()))[1], plain)
        allowed = {part: max(allowed[part], _NOISE_FACTOR * noise[part]) for part in errors}
        note += f"; plain's own noise is {noise['loss']:.1e} and {noise['update']:.1e}"
        if allowed["update"] >= 1:
            note += ", too much for the update to prove anything"
    return all(errors[part] <= allowed[part] for part in errors), note


def _nudged(job: Job) -> Job:
    rng = np.random.default_rng(1)
    batches = [
        ((x * (1 + _NUDGE * rng.normal(size=x.shape))).astype(x.dtype), y) for x, y in job.batches
    ]
    return dataclasses.replace(job, batches=batches)


def _relative_errors(other: Outcome, plain: Outcome) -> dict[str, float]:
    errors = {}
    for part, prefix in (("loss", "step"), ("update", "update")):
        names = [name for name in plain if name.startswith(prefix)]
        error = _norm([_norm(other[name] - plain[name]) for name in names])
        errors[part] = error / (_norm([_norm(plain[name]) for name in names]) + _ABSOLUTE)
    return errors


def _norm(values: np.ndarray | list[float]) -> float:
    return float(np.linalg.norm(np.asarray(values, "float64").ravel()))


def _in_brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
