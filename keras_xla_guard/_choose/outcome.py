"""What the timing of plans has found, in words."""

from __future__ import annotations

from keras_xla_guard._choose.autotuner import Autotuner, State
from keras_xla_guard._choose.choice import PLAIN
from keras_xla_guard._report.functions import Timing


def in_words(tuner: Autotuner, step_seconds: float, cost: float, is_recalled: bool) -> str:
    """`step_seconds` is the champion's, and `cost` the start-up."""
    chose = f"Chose {tuner.champion.name}{', as timed before' if is_recalled else ''}"
    spent = f"Start-up took {cost:.1f} s{'' if tuner.state is State.SETTLED else ' so far'}"
    shares = [tuner.search.share(choice) for choice in tuner.search.times if choice.uses_xla]
    share = min(filter(None, shares), default=None)
    if share is None:
        untimed = ", and has not timed it against the plain graph" * tuner.champion.uses_xla
        return f"{chose}{untimed}. {spent}."
    if tuner.champion == PLAIN:
        return f"{chose}: XLA was at best {1 / share:.2f} times as fast. {spent}."
    share = tuner.search.share(tuner.champion) or share
    speed = f"{1 / share:.2f} times as fast"
    if share > 1:
        return f"{chose}, whose steps can be merged. Singly it is {speed} as plain. {spent}."
    saving = step_seconds / share - step_seconds
    payback = f", which is won back by step {_roughly(cost / saving):,}" if saving > 0 else ""
    return f"{chose}: {speed} as the plain graph. {spent}{payback}."


def so_far(tuner: Autotuner, cost: float) -> str:
    champion, challenger = tuner.champion.name, tuner.challenger.name
    doing = f"Steps are taking turns between {champion} and {challenger}"
    if tuner.state is State.PREPARING:
        doing = f"Steps are running on {champion} while {challenger} is compiled"
    return f"{doing}. Start-up took {cost:.1f} s so far."


def too_short(step_seconds: float, cost: float) -> str:
    """`step_seconds` is 0 if no step has been timed."""
    step = f", and a step takes {float(f'{1000 * step_seconds:.2g}'):g} ms" * bool(step_seconds)
    return f"The job is too short for a compilation: that would take about {cost:.0f} s{step}."


def timings(tuner: Autotuner, step_seconds: float) -> tuple[Timing, ...]:
    times = tuner.search.times
    if tuner.champion not in times or not step_seconds:
        return ()
    unit = step_seconds / times[tuner.champion]
    return tuple(
        Timing(each.name, time * unit, each == tuner.champion) for each, time in times.items()
    )


def _roughly(steps: float) -> int:
    return max(1, round(float(f"{steps:.2g}")))
