"""What a recipe gives, and what the recipes share."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import keras

BATCH = 4
LEARNING_RATE = 0.01


class NoRecipe(Exception):
    """The sweep does not know how to train around this class."""


@dataclasses.dataclass
class Job:
    """A model that is not yet compiled, and one batch for each step."""

    model: keras.Model
    batches: list[tuple[Any, Any]]
    loss: Any = "mse"
    metrics: list[Any] | None = None
    optimizer: Any = dataclasses.field(default_factory=lambda: keras.optimizers.SGD(LEARNING_RATE))


def construct(cls: type, required: Mapping[str, Any], **given: Any) -> Any:
    """Looks required arguments up by name, so that most new classes need no new recipe."""
    for name, parameter in inspect.signature(cls).parameters.items():
        is_named = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        if is_named and parameter.default is parameter.empty and name not in given:
            if name not in required:
                raise NoRecipe(f"no value is known for its argument `{name}`")
            given[name] = required[name]
    return cls(**given)
