"""What a trial of one region, on one set of inputs, can find."""

from __future__ import annotations

import dataclasses
import enum

import tensorflow as tf

from keras_xla_guard._graph.ir import Node
from keras_xla_guard._reproduce.evidence import Evidence


class Fault(enum.Enum):
    """Each value is the id of a finding."""

    COMPILE_ERROR = "compile-error"
    WRONG_RESULT = "wrong-result"
    # A condition of a rewrite does not hold.
    UNMET_CONDITION = "unsafe-op"
    OUT_OF_MEMORY = "out-of-memory"
    # XLA has a NaN or an infinity where plain has none.
    NOT_FINITE = "not-finite"


@dataclasses.dataclass(frozen=True)
class Passed:
    outputs: list[tf.Tensor]
    # Why it was not compared with plain, if it should have been.
    unverified_because: str = ""
    plain_seconds: float = 0.0


@dataclasses.dataclass(frozen=True)
class PlainFails:
    """These inputs say nothing about XLA."""

    message: str


@dataclasses.dataclass(frozen=True)
class PlainNotFinite:
    """The finite check has held the region back, and plain's results are not finite either."""

    # If plain has no NaN: the ops that write or make its infinities, each with their sign.
    infinities: frozenset[tuple[Node, int]]
    # XLA's, if they agree with plain's, and say enough about the region to approve it.
    outputs: list[tf.Tensor] | None = None
    # The step itself deals with them, as loss scaling does, and none reaches a result.
    is_handled: bool = False


@dataclasses.dataclass(frozen=True)
class Failed:
    fault: Fault
    detail: str
    culprit: Node | None = None
    # Whether other inputs might pass.
    may_be_chance: bool = False
    # Whether the fault lies with every op of the culprit's type.
    is_general: bool = False
    # False if plain has not run, so that a NaN may be its own too.
    was_compared: bool = True
    # Earlier ops whose rounding the culprit depends on, and which leave XLA with it.
    contributors: tuple[Node, ...] = ()
    evidence: Evidence | None = None


Outcome = Passed | PlainFails | PlainNotFinite | Failed
OUT_OF_MEMORY_ERRORS = (tf.errors.ResourceExhaustedError, MemoryError)
