"""When to compile: at once, by count, or by the clock. It takes plain numbers, and keeps none."""

from __future__ import annotations

import enum
from typing import NamedTuple

# `mode="xla"` compiles this many shapes at first sight, and later ones when they recur.
SHAPES_AT_FIRST_SIGHT = 8
# Where no clock may decide, this many steps are taken to pay for a compilation.
STEPS_THAT_PAY = 500
# How many times as long as a delay the steps must take. The default mode promises to cost at most a
# tenth and 0.3 s. XLA nearly always speeds small ops up, so they get no margin for a cost that was
# misjudged. Products and convolutions often gain nothing. A further plan seldom does, and may take
# twice as long to compile as the first.
FACTOR_FOR_SMALL_OPS, FACTOR_FOR_ARITHMETIC, FACTOR_FOR_A_FURTHER_PLAN = 10, 18, 25
_SECONDS_THAT_ANY_JOB_BEARS = 0.1


class Strategy(enum.Enum):
    # As much XLA as is correct, from the first step.
    MOST_XLA = enum.auto()
    # The first guess, by counting steps alone, so that every run and worker rounds alike.
    COUNTED = enum.auto()
    TIMED = enum.auto()


class Estimate(NamedTuple):
    """Of some work that may make a step faster, in seconds."""

    # The work itself, and the part of that by which it holds the steps up.
    cost: float
    delay: float
    # The share of the steps' time that it should save afterwards.
    gain: float
    factor: float


class Length(NamedTuple):
    """The seconds that the steps of one trace take."""

    so_far: float
    sure_to_come: float = 0.0
    likely_to_come: float = 0.0
    # What the guard has saved them so far, less what it has cost them.
    saved: float = 0.0


def is_due_at_sight(sightings: int, compiled: int) -> bool:
    """For `mode="xla"`, with that many shapes `compiled` already."""
    return sightings > 1 or compiled < SHAPES_AT_FIRST_SIGHT


def is_due_by_count(steps: float) -> bool:
    """`steps` are those of one shape that have run or are sure to come."""
    return steps >= STEPS_THAT_PAY


def earns_exact_code(steps: int, of_all: int) -> bool:
    """Whether a shape that has been padded for that many steps is common enough to stop that."""
    return is_due_by_count(steps) and steps >= of_all / SHAPES_AT_FIRST_SIGHT


def is_due_by_the_clock(work: Estimate, steps: Length) -> bool:
    """Whether the work should pay, and the job can bear it if it does not."""
    # The steps that run during the work gain nothing from it.
    afterwards = steps.likely_to_come - (work.cost - work.delay)
    pays = work.gain * afterwards > work.delay
    return pays and can_bear(work.delay, steps, work.factor)


def can_bear(delay: float, steps: Length, factor: float) -> bool:
    at_risk = delay - steps.saved - _SECONDS_THAT_ANY_JOB_BEARS
    return steps.so_far + steps.sure_to_come >= factor * at_risk
