"""What a trial of a region can find."""

from __future__ import annotations

import dataclasses

import tensorflow as tf

from keras_xla_guard._graph.ir import Node


@dataclasses.dataclass(frozen=True)
class Passed:
    # None if there was no memory to run it.
    outputs: list[tf.Tensor] | None
    is_verified: bool


@dataclasses.dataclass(frozen=True)
class PlainFails:
    """These inputs say nothing about XLA."""

    message: str


@dataclasses.dataclass(frozen=True)
class Failed:
    # The id of the finding.
    kind: str
    detail: str
    culprit: Node | None = None
    # Whether other inputs might pass.
    may_be_chance: bool = False
    # Whether the fault lies with every op of the culprit's type.
    is_general: bool = False


Verdict = Passed | PlainFails | Failed
