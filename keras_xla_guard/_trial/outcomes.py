"""What a trial of one region, on one set of inputs, can find."""

from __future__ import annotations

import dataclasses
import enum

import tensorflow as tf

from keras_xla_guard._graph.ir import Node


class Fault(enum.Enum):
    """Each value is the id of a finding."""

    COMPILE_ERROR = "compile-error"
    WRONG_RESULT = "wrong-result"
    # A condition of a rewrite does not hold.
    UNMET_CONDITION = "unsafe-op"
    OUT_OF_MEMORY = "out-of-memory"


@dataclasses.dataclass(frozen=True)
class Passed:
    outputs: list[tf.Tensor]
    # Why it was not compared with plain, if it should have been.
    unverified_because: str = ""


@dataclasses.dataclass(frozen=True)
class PlainFails:
    """These inputs say nothing about XLA."""

    message: str


@dataclasses.dataclass(frozen=True)
class Failed:
    fault: Fault
    detail: str
    culprit: Node | None = None
    # Whether other inputs might pass.
    may_be_chance: bool = False
    # Whether the fault lies with every op of the culprit's type.
    is_general: bool = False


Outcome = Passed | PlainFails | Failed
OUT_OF_MEMORY_ERRORS = (tf.errors.ResourceExhaustedError, MemoryError)
