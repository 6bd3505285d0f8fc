"""All that the scheduler knows of one trace. Orders and reports are functions of it."""

from __future__ import annotations

import collections
import dataclasses
import statistics
from collections.abc import Hashable

from keras_xla_guard._schedule.backoff import Backoff
from keras_xla_guard._schedule.costs import CostModel
from keras_xla_guard._schedule.messages import Coverage, StepBegins, Work
from keras_xla_guard._schedule.policy import Strategy
from keras_xla_guard._schedule.race import Race
from keras_xla_guard._schedule.spot_checks import SpotChecks
from keras_xla_guard._schedule.variants import PLAIN, Search, Shape, Variant

_MOST_SHAPES = 4096
_RECENT_TIMES = 9
_NOT_BUILT = Coverage(surveyed=frozenset())


@dataclasses.dataclass
class Usage:
    """The steps of one shape, or of all."""

    steps: int = 0
    timed: int = 0
    # True for the shape of one region behind a gate, and not of a whole step.
    belongs_to_a_region: bool = False
    times: collections.deque[tuple[Variant, float]] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=_RECENT_TIMES)
    )
    attempts: dict[Hashable, Backoff] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(Backoff)
    )


@dataclasses.dataclass
class State:
    strategy: Strategy
    costs: CostModel
    search: Search = dataclasses.field(default_factory=Search)
    # Whether the script runs this step in XLA when it is not guarded.
    script_uses_xla: bool = False
    checks_results: bool = True
    # A seeded sampler outside XLA ties every step to one plan, whose gates may also run it plain.
    has_one_plan: bool = False
    # Whether padding is still to be tried, and whether it has taken the rare shapes away.
    may_pad: bool = False
    is_bucketed: bool = False

    is_planned: bool = False
    coverage: dict[Variant, Coverage] = dataclasses.field(default_factory=dict)
    # What is under way: the work with its shape, or else a race.
    work: Work | None = None
    work_shape: Shape = ()
    # The variant and the number of the latest step for which work was wished.
    last_attempt: tuple[Variant, int] | None = None
    race: Race | None = None
    has_raced: bool = False

    # The latest step that was seen, and the clock at the first.
    step: StepBegins = StepBegins((), 0.0)  # noqa: RUF009
    start: float | None = None
    steps_in_job: int = 0
    # The most steps that a block could hold in this job. 0 until one could have been formed.
    room_in_a_block: int = 0
    has_ended: bool = False
    total: Usage = dataclasses.field(default_factory=Usage)
    by_shape: dict[Shape, Usage] = dataclasses.field(default_factory=dict)
    has_been_set_up: set[Variant] = dataclasses.field(default_factory=set)

    # Measured: all start-up so far, the latest compilation, and plain's step in a verification.
    start_up_seconds: float = 0.0
    compiling_seconds: float = 0.0
    plain_seconds: float = 0.0
    # Planning and surveys since the latest compilation, which are the first part of the next.
    planning_seconds: float = 0.0
    # An estimate of what the steps have gained over the unguarded script, less the guard's work.
    saved_seconds: float = 0.0

    spot_checks: SpotChecks = dataclasses.field(default_factory=SpotChecks)
    # Pauses XLA after steps that were held back, and spaces out the search for their cause.
    held_back: Backoff = dataclasses.field(default_factory=Backoff)
    investigations: Backoff = dataclasses.field(default_factory=Backoff)
    # Stops gates from keeping inputs that never earn a compilation, which would slow every step.
    kept_in_vain: Backoff = dataclasses.field(default_factory=Backoff)
    steps_not_kept: int = 0

    def usage(self, shape: Shape) -> Usage:
        if shape not in self.by_shape:
            if len(self.by_shape) >= _MOST_SHAPES:
                self.by_shape.clear()
            self.by_shape[shape] = Usage()
        return self.by_shape[shape]

    @property
    def steps_by_shape(self) -> dict[Shape, int]:
        return {
            shape: each.steps
            for shape, each in self.by_shape.items()
            if not each.belongs_to_a_region
        }

    def coverage_of(self, variant: Variant) -> Coverage:
        return self.coverage.get(variant, _NOT_BUILT)

    def runs(self, variant: Variant, shape: Shape) -> bool:
        return variant == PLAIN or self.coverage_of(variant).runs(shape)

    @property
    def plain_can_run(self) -> bool:
        return all(each.plain_can_run for each in self.coverage.values())

    def champion(self, shape: Shape, may_merge: bool = True, may_use_xla: bool = True) -> Variant:
        """The fastest variant that is ready for `shape`."""
        times, may_merge = self.search.times, may_merge and self.room_in_a_block > 0
        allowed = (
            each
            for each in times
            if (may_merge or not each.is_merged) and (may_use_xla or not each.uses_xla)
            if self.runs(each, shape)
        )
        return min(allowed, key=times.__getitem__, default=PLAIN)

    @property
    def leader(self) -> Variant:
        """The fastest variant that is ready for any shape."""
        times = self.search.times
        built = (each for each in times if each == PLAIN or self._is_in_use(each))
        return min(built, key=times.__getitem__, default=PLAIN)

    def _is_in_use(self, variant: Variant) -> bool:
        """One that was chosen by rule counts even if it never ran, so that its findings show."""
        coverage = self.coverage.get(variant)
        return coverage is not None and bool(coverage.ready or not variant.is_merged)

    def frequency(self, shape: Shape) -> float:
        """The share of later steps that will have the present step's `shape`."""
        earlier, steps = self.usage(shape).steps, self.total.steps
        # One sighting among other shapes proves nothing.
        return (earlier + 1) / (steps + 1) if earlier or not steps else 0.0

    def seconds(self, variant: Variant, shape: Shape | None = None) -> float:
        """A step's usual time, from those of all shapes if `shape` has none. 0 if it is unknown."""
        for usage in (self.by_shape.get(shape, self.total), self.total):
            ratios = ((self.search.ratio(variant, each), time) for each, time in usage.times)
            if times := [ratio * time for ratio, time in ratios if ratio]:
                # The low median, so that one stall among two steps does not make a job look long.
                return statistics.median_low(times)
        return 0.0

    def learn(self, **changes: object) -> None:
        self.search = dataclasses.replace(self.search, **changes)  # type: ignore[arg-type]
