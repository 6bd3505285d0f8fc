"""What the timing of plans has found, in words."""

from __future__ import annotations

from keras_xla_guard._choose.candidates import name_of
from keras_xla_guard._choose.tuner import Tuner


def in_words(tuner: Tuner, cost: float) -> str:
    """`cost` is the start-up, in seconds."""
    chose = f"Chose {name_of(tuner.champion)}{', as timed before' if tuner.is_recalled else ''}"
    spent = f"Start-up took {cost:.1f} s{'' if tuner.is_settled else ' so far'}"
    share = min((share for choice, share in tuner.shares.items() if choice is not None), default=1)
    speed = f"{1 / share:.2f} times as fast"
    if tuner.champion is None:
        return f"{chose}: XLA was at best {speed}. {spent}."
    saving = (1 - share) * tuner.plain_seconds
    payback = f", which is won back by step {_roughly(cost / saving):,}" if saving > 0 else ""
    return f"{chose}: {speed} as the plain graph. {spent}{payback}."


def so_far(tuner: Tuner, cost: float) -> str:
    plans = f"{name_of(tuner.champion)} and {name_of(tuner.challenger)}"
    return f"Steps are taking turns between {plans}. Start-up took {cost:.1f} s so far."


def _roughly(steps: float) -> int:
    return max(1, round(float(f"{steps:.2g}")))
