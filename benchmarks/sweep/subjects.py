"""Finds the subjects in Keras itself, so that a new class cannot be missed."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable

import keras

from benchmarks.sweep import applications, layers, training
from benchmarks.sweep.recipe import Job, NoRecipe

_RECIPES: dict[str, Callable[..., Job]] = {
    "layers": layers.job,
    "losses": training.loss_job,
    "metrics": training.metric_job,
    "optimizers": training.optimizer_job,
}
_UNTRAINABLE = {
    **dict.fromkeys(("Layer", "Wrapper", "Loss", "Metric", "Optimizer"), "it is a base class"),
    **dict.fromkeys(("InputSpec", "OptimizerMap"), "it only holds settings"),
    **dict.fromkeys(("FlaxLayer", "JaxLayer"), "it needs JAX"),
    "TorchModuleWrapper": "it needs PyTorch",
}


@dataclasses.dataclass(frozen=True)
class Subject:
    group: str
    name: str
    build: Callable[..., Job]

    @property
    def key(self) -> str:
        return f"{self.group}/{self.name}"


def every_subject() -> list[Subject]:
    """Runs no TensorFlow op, since a runtime that has started does not survive a fork."""
    subjects = []
    for group, recipe in _RECIPES.items():
        # By class, since aliases such as MaxPool2D are one subject.
        classes = {cls for cls in vars(getattr(keras, group)).values() if inspect.isclass(cls)}
        for cls in sorted(classes, key=lambda each: each.__name__):
            build = _refuse if cls.__name__ in _UNTRAINABLE else recipe
            subjects.append(Subject(group, cls.__name__, functools.partial(build, cls)))
    for family in applications.families():
        build = functools.partial(applications.job, family)
        subjects.append(Subject("applications", family, build))
    return subjects


def _refuse(cls: type) -> Job:
    raise NoRecipe(_UNTRAINABLE[cls.__name__])
