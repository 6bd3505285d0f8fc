"""Whether the rest of a job is long enough to pay for one more compilation."""

from __future__ import annotations

from keras_xla_guard._choose.usage import Usage

# A first estimate of a compilation with its trial, until one has been measured.
_SECONDS_PER_PLAN, _SECONDS_PER_OP = 0.3, 0.004
_SET_UP_SECONDS_PER_OP = 0.0005
# The share of a job's time that may go into the first plan, and into all of them together.
_FIRST_SHARE, _TOTAL_SHARE = 0.4, 0.2
STEPS_TO_MEASURE = 3
# A hand-written loop does not say how long it is. One that gets this far is taken to be long.
STEPS_OF_A_LONG_LOOP = 8


def estimated_cost(ops: int) -> float:
    return _SECONDS_PER_PLAN + _SECONDS_PER_OP * ops


def set_up_seconds(ops: int) -> float:
    """About what TensorFlow takes to instantiate a plain function, in its first call."""
    return 0.01 + _SET_UP_SECONDS_PER_OP * ops


def allows(cost: float, spent: float | None, usage: Usage, steps_left: float | None) -> bool:
    """`spent` is what earlier plans have cost, or None for the first."""
    if usage.timed_steps < STEPS_TO_MEASURE:
        return False
    if steps_left is None and spent is None:
        return usage.steps >= STEPS_OF_A_LONG_LOOP
    # A job that has already taken a while, perhaps as many short calls, will likely go on.
    ahead = max(steps_left or 0, 4 * usage.steps) * usage.step_seconds
    return cost <= _FIRST_SHARE * ahead if spent is None else spent + cost <= _TOTAL_SHARE * ahead
