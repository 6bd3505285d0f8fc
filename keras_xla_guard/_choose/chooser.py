"""Says which plan a step takes, and when the next compilation is due. It needs no TensorFlow."""

from __future__ import annotations

import enum
from collections.abc import Hashable

from keras_xla_guard._choose import outcome
from keras_xla_guard._choose.autotuner import Autotuner, Search, State
from keras_xla_guard._choose.budget import Budget, Outlook
from keras_xla_guard._choose.choice import MOST_XLA, PLAIN, Choice
from keras_xla_guard._report.findings import Finding
from keras_xla_guard._report.functions import Timing

# Where no clock may decide, this many steps are taken to pay for a compilation.
_STEPS_THAT_PAY = 500
# What another candidate may save over the best so far. Most save nothing.
_SAVING_OF_A_VARIANT = 0.05
# A trace whose shapes vary may have a part that does not, and is looked at with this margin.
_MARGIN_FOR_A_LOOK = 4
# A shape that this share of the steps has.
_USUAL = 0.15
_STEPS_TO_MEASURE = 2
_STEPS_OF_A_RACE = 8


class Rule(enum.Enum):
    # As much XLA as is correct, from the first step.
    MOST_XLA = enum.auto()
    # The first guess, by counting steps alone, so that every run and worker rounds alike.
    FIXED = enum.auto()
    TIMED = enum.auto()


class Chooser:
    def __init__(self, rule: Rule, budget: Budget, reason_for_rule: str = "") -> None:
        self.rule, self.budget, self._reason = rule, budget, reason_for_rule
        self.usage, self.tuner = budget.usage, Autotuner.settled_on(PLAIN)
        self.has_started = self._is_recalled = self._is_too_short = self.lacks_a_shape = False
        # The job of known length that was last found too short, and its step's seconds then.
        self._short_job = -1, 0.0
        # The time spent on anything but steps.
        self.seconds = self._seconds_before_challenge = 0.0
        # What plain took in a verification, where it has run no step.
        self.plain_seconds = 0.0
        self._has_set_up: set[Choice] = set()

    @property
    def is_challenged(self) -> bool:
        return self.tuner.state in (State.PREPARING, State.RACING)

    def is_time_to_start(
        self, signature: Hashable, outlook: Outlook, has_plain_results: bool
    ) -> bool:
        usage, budget = self.usage, self.budget
        if self.rule is Rule.FIXED:
            is_due = self.earns(signature, usage.frequency(signature), outlook)
            is_measured = True
        else:
            seconds, saving = usage.step_seconds(in_xla=False), budget.expected_saving
            is_slow = seconds > budget.cost
            is_measured = usage.timed_steps >= _STEPS_TO_MEASURE or is_slow
            share = max(usage.frequency(signature), 1 / _MARGIN_FOR_A_LOOK)
            cost = budget.cost_with_runs(seconds, has_plain_results)
            is_due = is_measured and budget.allows(outlook, seconds, saving, share, cost)
            # Steps that are a little slower than they seemed do not overturn that.
            is_due &= outlook.job != self._short_job[0] or seconds > 2 * self._short_job[1]
        is_known = outlook.is_exact and (is_measured or outlook.steps_left < _STEPS_TO_MEASURE)
        self._is_too_short = is_known and not is_due
        if self._is_too_short and outlook.job != self._short_job[0]:
            self._short_job = outlook.job, usage.step_seconds(in_xla=False)
        return is_due

    def start(self, search: Search, champion: Choice | None, is_recalled: bool) -> None:
        """Without a champion, the first guess starts as one."""
        if self.rule is Rule.TIMED:
            self.tuner = Autotuner(search, champion or search.first_guess)
        else:
            self.tuner = Autotuner.settled_on(
                MOST_XLA if self.rule is Rule.MOST_XLA else search.first_guess
            )
        self.has_started, self._is_recalled = True, is_recalled

    def challenge(self, signature: Hashable, outlook: Outlook, is_paid_for: bool = False) -> None:
        """Takes up the next candidate, if the job can pay for it."""
        tuner, budget = self.tuner, self.budget
        challenger = tuner.next_candidate if tuner.state is State.WAITING else None
        seconds = self.usage.step_seconds(tuner.champion.uses_xla)
        if challenger is None or not (is_paid_for or self.usage.timed_steps >= _STEPS_TO_MEASURE):
            return
        is_first = tuner.champion == PLAIN and not tuner.search.times
        saving, cost = budget.expected_saving if is_first else _SAVING_OF_A_VARIANT, None
        if challenger == PLAIN:
            cost = budget.set_up_seconds + _STEPS_OF_A_RACE * max(self.plain_seconds - seconds, 0)
        if is_paid_for or budget.allows(
            outlook, seconds, saving, self.usage.frequency(signature), cost
        ):
            tuner.prepare(challenger)
            self._seconds_before_challenge = 0.0 if is_first else self.seconds

    def earns(self, signature: Hashable, frequency: float, outlook: Outlook) -> bool:
        """Whether a further shape is worth compiling, if that share of the steps has it."""
        usage, tuner = self.usage, self.tuner
        if self.rule is Rule.FIXED:
            return frequency * max(outlook.steps_left, usage.steps) >= _STEPS_THAT_PAY
        if self.is_challenged or not tuner.champion.uses_xla:
            return False
        seconds, share = usage.step_seconds(False, signature), tuner.search.share(tuner.champion)
        saving = self.budget.expected_saving if share is None else 1 - share
        in_xla = usage.step_seconds(in_xla=True)
        # The mean of all shapes is no yardstick for this one, unless the gap is plain to see.
        if seconds > 4 * in_xla > 0:
            saving = max(saving, 1 - in_xla / seconds)
        cost = self.budget.cost_with_runs(seconds, has_plain_results=False)
        return self.budget.allows(outlook, seconds, saving, frequency, cost)

    def earns_first_shape(self, signature: Hashable, frequency: float, outlook: Outlook) -> bool:
        """What has paid for a plan has paid for one usual shape, but not for a rare one."""
        usage, budget = self.usage, self.budget
        is_usual = frequency == 1 or (frequency >= _USUAL and usage.steps_with(signature) > 2)
        if is_usual or not signature or (self.rule is not Rule.TIMED and frequency > 0):
            earns = True
        else:
            seconds = usage.step_seconds(False, signature)
            earns = budget.allows(outlook, seconds, budget.expected_saving, frequency)
        self.lacks_a_shape = not earns
        return earns

    def charge(self, seconds: float, is_beside_steps: bool) -> None:
        self.seconds += seconds
        self.budget.charge(seconds, is_beside_steps)

    def start_race(self, signature: Hashable) -> None:
        self._measure_cost()
        known = self.usage.step_seconds(self.tuner.champion.uses_xla, signature)
        self.tuner.start_race(known)

    def _measure_cost(self) -> None:
        if self.tuner.challenger.uses_xla:
            self.budget.cost = self.seconds - self._seconds_before_challenge

    def record(self, choice: Choice, signature: Hashable, seconds: float, is_raced: bool) -> bool:
        """Takes a step's time. Returns whether that has ended a race."""
        tuner = self.tuner
        if choice not in self._has_set_up:
            self._has_set_up.add(choice)
            # A first call also sets its function up, so it counts only if it took far longer.
            if seconds < 2 * self.budget.cost + 4 * self.budget.set_up_seconds:
                return False
            seconds -= self.budget.set_up_seconds
        if choice in (tuner.champion, PLAIN) or tuner.champion == PLAIN:
            self.usage.record(signature, choice.uses_xla, seconds)
        if tuner.state is not State.RACING or not is_raced:
            return False
        before = tuner.champion
        tuner.record(choice, signature, seconds)
        if tuner.champion != before and before.uses_xla and tuner.champion.uses_xla:
            times = tuner.search.times
            self.usage.scale_xla_times(times[tuner.champion] / times[before])
        self._is_recalled &= tuner.state is State.RACING
        return tuner.state is not State.RACING

    def timings(self) -> tuple[Timing, ...]:
        return outcome.timings(self.tuner, self.usage.step_seconds(self.tuner.champion.uses_xla))

    def standing(self, has_ended: bool) -> Finding | None:
        """`has_ended` says that the job is over, so that no more can be said of it later."""
        tuner = self.tuner
        if self.rule is Rule.MOST_XLA:
            return None
        if self.rule is Rule.FIXED and self.has_started:
            detail = f"Chose {tuner.champion.name} by a fixed rule, as {self._reason}."
            return Finding("plan-chosen", detail=detail)
        if self.is_challenged and self.lacks_a_shape and tuner.champion == PLAIN:
            return Finding("too-short", detail="No one input shape has come often enough.")
        if self.is_challenged:
            return Finding("still-timing", detail=outcome.so_far(tuner, self.seconds))
        if tuner.champion == PLAIN and not tuner.search.times and not tuner.search.unusable:
            detail = outcome.too_short(self.usage.step_seconds(in_xla=False), self.budget.cost)
            return Finding("too-short", detail=detail) if self._is_too_short or has_ended else None
        seconds = self.usage.step_seconds(tuner.champion.uses_xla)
        return Finding(
            "plan-chosen", detail=outcome.in_words(tuner, seconds, self.seconds, self._is_recalled)
        )
