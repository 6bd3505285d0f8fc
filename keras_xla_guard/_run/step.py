"""What an entry point tells the core about the function that it guards, and about one call."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Collection
from typing import NamedTuple

import tensorflow as tf

from keras_xla_guard._choose.budget import Outlook
from keras_xla_guard._compat.function_hooks import Role
from keras_xla_guard._report.functions import FunctionReport, StepKind
from keras_xla_guard._trial.history import Signature


class Unguarded(enum.Enum):
    """How the script runs the function when the guard's line is taken out."""

    PLAIN = enum.auto()
    # The script has asked for XLA, and Keras has switched it off.
    SWITCHED_OFF = enum.auto()
    XLA = enum.auto()


@dataclasses.dataclass(frozen=True)
class Step:
    kind: StepKind
    name: str
    unguarded: Unguarded = Unguarded.PLAIN
    # Those of the model, whether or not this step has ops of them.
    layer_names: Collection[str] = ()
    # What is known of the running job, with its steps counted in calls of this function.
    outlook: Callable[[], Outlook] = Outlook
    # Whether a message has to start a new line, since a progress bar is on the present one.
    start_new_line: Callable[[], bool] = bool
    # Moves the seeds of `tf.random` ops, whose own streams an earlier trace has drawn from.
    seed_shift: int = 0

    @property
    def has_gradients(self) -> bool:
        """False where gradients, losses and dropout are rightly missing."""
        return self.kind not in (StepKind.TEST, StepKind.PREDICT, StepKind.GENERATE)

    def blank_report(self, role: Role = Role.WHOLE) -> FunctionReport:
        name = self.name if role is Role.WHOLE else f"{self.name} ({role.value})"
        return FunctionReport(name, is_users_function=self.kind is StepKind.FUNCTION)


class Priority(enum.Enum):
    """What the function's other traces mean for this call."""

    # They have used up `max_shapes`, or XLA cannot take this call.
    NEVER = enum.auto()
    WHEN_EARNED = enum.auto()
    # It is the function's first call, and so the one for which XLA may have been asked.
    FIRST = enum.auto()
    # The plain graph may not be able to run it.
    URGENT = enum.auto()


class Call(NamedTuple):
    signature: Signature
    inputs: list[tf.Tensor]
    outlook: Outlook = Outlook()
    priority: Priority = Priority.WHEN_EARNED
