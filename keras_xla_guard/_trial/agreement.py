"""`agree`: whether another form of a function does what the plain form does, up to rounding."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence

import tensorflow as tf

from keras_xla_guard._compat.tf_internals import FlatCall
from keras_xla_guard._trial.comparison import Digest, disagreements
from keras_xla_guard._trial.copies import try_out
from keras_xla_guard._trial.reference import Reference


@dataclasses.dataclass(frozen=True)
class Expected:
    """What a reference has done with some inputs. One run of it serves every candidate."""

    reference: Reference
    inputs: list[tf.Tensor]
    digests: list[Digest]

    @classmethod
    def of(cls, reference: Reference, inputs: list[tf.Tensor]) -> Expected:
        """Runs the reference, and raises what that raises."""
        return cls(reference, inputs, reference.digests(inputs))

    def digests_of(self, candidate: FlatCall) -> list[Digest]:
        """Runs `candidate` on the same inputs, and leaves every variable as it was."""
        return try_out(candidate, self.inputs, self.reference.written_dtypes)[1]


class Symptom(enum.Enum):
    # The candidate has a NaN or an infinity that the reference has not.
    NOT_FINITE = enum.auto()
    # A loop amplifies rounding so much that a right result cannot be told from a wrong one.
    CHAOTIC = enum.auto()
    BEYOND_ROUNDING = enum.auto()


@dataclasses.dataclass(frozen=True)
class Difference:
    symptom: Symptom
    # Which of the digests are beyond rounding.
    places: Sequence[int] = ()


def agree(expected: Expected, candidate: FlatCall, *, distrusts_chaos: bool = True) -> bool:
    actual = expected.digests_of(candidate)
    return find_difference(expected, actual, distrusts_chaos=distrusts_chaos) is None


def find_difference(
    expected: Expected, actual: list[Digest], *, distrusts_chaos: bool
) -> Difference | None:
    """None if `actual` is within the tolerance, or as close as plain is when it rounds otherwise.

    In a chaotic loop, rounding would excuse anything. With `distrusts_chaos`, it excuses nothing.
    """
    reference, inputs = expected.reference, expected.inputs
    if not disagreements(expected.digests, actual, reference.precision):
        return None
    pairs = zip(expected.digests, actual, strict=True)
    if any(got.not_finite - want.not_finite for want, got in pairs):
        return Difference(Symptom.NOT_FINITE)
    if distrusts_chaos and reference.is_chaotic(inputs):
        return Difference(Symptom.CHAOTIC)
    places = reference.suspects(inputs, expected.digests, actual)
    return Difference(Symptom.BEYOND_ROUNDING, places) if places else None
