"""Says which function runs a step, and for how many steps that holds."""

from __future__ import annotations

from keras_xla_guard._choose.autotuner import State
from keras_xla_guard._choose.choice import PLAIN, Choice
from keras_xla_guard._choose.chooser import Chooser, Rule
from keras_xla_guard._run.monitor import Monitor
from keras_xla_guard._run.plans import Plans
from keras_xla_guard._run.routes import FOR_GOOD, Route, RouteBook, StepCall
from keras_xla_guard._trial.history import Signature

_STEPS_ALWAYS_TIMED = 8
# While the choice is open, the session looks at a step about this often.
_SECONDS_BETWEEN_LOOKS = 0.1


class Router:
    def __init__(
        self, plans: Plans, chooser: Chooser, monitor: Monitor, must_pin: bool, verifies: bool
    ) -> None:
        """`must_pin` says that a sampler's stream ties every step to the function of the first."""
        self._plans, self._chooser, self._monitor = plans, chooser, monitor
        self._must_pin, self._verifies = must_pin, verifies
        self.book, self._usage = RouteBook(), chooser.usage
        # The plan of that first function.
        self.pinned: Choice | None = None
        self.has_run_plain = self._is_stopped = False

    def count_steps(self) -> None:
        self.book.tally(self._usage)

    def revoke(self) -> None:
        """The session sees the next step."""
        self.book.clear(self._usage)

    def stop_using_xla(self) -> None:
        self._is_stopped = True
        self.revoke()
        self._plans.keep_only(self.pinned)
        for pinned in self._plans.candidates.values():
            pinned.stop_using_xla()

    def issue(self, signature: Signature, has_work_under_way: bool) -> Route:
        tuner, plans, steps = self._chooser.tuner, self._plans, self._usage.steps
        calls = ((each, plans.call_for(each, signature)) for each in (tuner.turn, tuner.champion))
        choice, call = next((pair for pair in calls if pair[1]), (PLAIN, None))
        lease = self._lease(signature, has_work_under_way)
        if choice.uses_xla and not self._is_stopped:
            pause = self._monitor.plain_steps_ahead(steps)
            choice, call = (PLAIN, None) if pause else (choice, call)
            lease = min(lease, max((pause or self.steps_to_spot_check(signature)) - 1, 0))
        is_timed = self._chooser.rule is Rule.TIMED and not self._is_stopped
        route = Route(self._pinned_call(choice) or call or plans.plain, choice, lease, is_timed)
        running = plans.candidates.get(self.pinned or choice)
        if running is not None and running.has_gates and not self._is_stopped:
            route.steps_left = min(lease, (running.mute_from(steps) or FOR_GOOD) - 1)
        self.has_run_plain |= route.call is plans.plain
        self._usage.steps_in_xla += choice.uses_xla
        return self.book.issue(signature, route)

    def is_raced(self, signature: Signature) -> bool:
        """Whether both sides of the race can run such a step."""
        sides = self._chooser.tuner.champion, self._chooser.tuner.challenger
        return all(self._plans.call_for(choice, signature) is not None for choice in sides)

    def steps_to_spot_check(self, signature: Signature) -> int:
        champion = self._plans.candidates.get(self._chooser.tuner.champion)
        is_checked = champion and champion.runs_in_xla(signature) and champion.can_run_plain
        if not (self._verifies and is_checked):
            return FOR_GOOD
        steps = self._usage.steps
        return self._monitor.plain_steps_ahead(steps) or self._monitor.steps_to_spot_check(steps)

    @property
    def choice_to_pin(self) -> Choice:
        tuner = self._chooser.tuner
        return tuner.champion if tuner.champion.uses_xla else tuner.search.first_guess

    def _pinned_call(self, choice: Choice) -> StepCall | None:
        """Where only one function may ever run, its gates choose between plain and XLA."""
        if self._must_pin and self.pinned is None:
            candidate = self._plans.candidates.get(self.choice_to_pin)
            has_regions = candidate is not None and candidate.executable.regions
            self.pinned = self.choice_to_pin if has_regions else PLAIN
        if self.pinned is None or self.pinned == PLAIN:
            return None
        candidate = self._plans.candidates[self.pinned]
        candidate.pause(choice == PLAIN)
        return self._plans.feeding(candidate.call())

    def _lease(self, signature: Signature, has_work_under_way: bool) -> int:
        """How many more such steps may run before the session has to see one."""
        chooser, tuner, usage = self._chooser, self._chooser.tuner, self._usage
        if self._is_stopped or self.pinned == PLAIN:
            return FOR_GOOD
        champion = self._plans.candidates.get(tuner.champion)
        is_open = has_work_under_way or (champion is not None and champion.lacks(signature))
        is_decided = chooser.has_started and tuner.state is State.SETTLED and not is_open
        if chooser.rule is not Rule.TIMED:
            return FOR_GOOD if is_decided else _STEPS_ALWAYS_TIMED * (chooser.rule is Rule.FIXED)
        is_racing = tuner.state is State.RACING and self.is_raced(signature)
        if usage.timed_steps < _STEPS_ALWAYS_TIMED or is_racing:
            return 0
        seconds = usage.step_seconds(tuner.champion.uses_xla) or usage.step_seconds(False)
        return FOR_GOOD if is_decided else int(_SECONDS_BETWEEN_LOOKS / max(seconds, 1e-5))
