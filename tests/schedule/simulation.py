"""Plays made-up jobs to the real scheduler, on a made-up clock.

The ranges are those of the benchmark's models and scripts, as recorded on two CPU cores: calls of
0.2 to 0.6 ms, steps of 0.2 to 200 ms, and 0.75 to 1.3 times the cost model's compiling time.
`python tests/schedule/simulation.py` prints the figures, and the worst jobs.
"""

import dataclasses
import itertools
import math
import random
import statistics

from keras_xla_guard._schedule import events
from keras_xla_guard._schedule.costs import CostModel
from keras_xla_guard._schedule.events import Coverage, Outlook, Priority, Task
from keras_xla_guard._schedule.ledger import Ledger
from keras_xla_guard._schedule.routes import route
from keras_xla_guard._schedule.scheduler import advance
from keras_xla_guard._schedule.state import State, Strategy
from keras_xla_guard._schedule.variants import MOST_XLA, PLAIN, Family, Search

IN_PYTHON, STOCK_SHARE = 0.25, 0.6
SECONDS_OF_A_LOOK = 1e-4


@dataclasses.dataclass(frozen=True)
class Job:
    ops: int = 1000
    call: float = 4e-4
    work: float = 0.01
    # How many times as fast XLA does the work, and its best other plan against that.
    xla: float = 2.0
    other_plan: float = 1.0
    slowness: float = 1.0
    noise: float = 0.0
    cores: int = 2
    has_a_gpu: bool = False
    asks_for_xla: bool = False
    folds: int = 1
    calls: int = 1
    steps: int = 10_000
    is_known: bool = True
    can_merge: bool = False
    # Each shape's share of the steps.
    shapes: tuple = (1.0,)

    @property
    def costs(self):
        return CostModel(
            self.ops,
            self.ops // 20,
            self.ops * 8e-4,
            is_on_a_cpu=not self.has_a_gpu,
            cores=self.cores,
        )

    @property
    def compiling(self):
        return self.costs.compiling_seconds * self.slowness

    @property
    def delay_share(self):
        return IN_PYTHON + (1 - IN_PYTHON) * (not self.has_a_gpu) / (self.cores + 1)

    def step_seconds(self, variant):
        speed = self.xla * (self.other_plan if variant.families else 1) if variant.uses_xla else 1
        return self.work / speed + self.call / (16 if variant.is_merged else 1)

    @property
    def fixed(self):
        """Tracing, which every contender has."""
        return self.folds * 1.5 * self.costs.tracing_seconds

    @property
    def unguarded(self):
        steps = self.folds * self.calls * self.steps
        if not self.asks_for_xla:
            return self.fixed + steps * self.step_seconds(PLAIN)
        stock = self.folds * min(len(self.shapes), steps) * STOCK_SHARE * self.compiling
        return self.fixed + stock + steps * self.step_seconds(MOST_XLA)

    @property
    def best_in_hindsight(self):
        """The best one variant for the commonest shapes, compiled beside the very first steps."""
        steps = self.folds * self.calls * self.steps
        merges = self.can_merge and self.shapes[0] > 0.5 and self.steps >= 4
        plain = self.step_seconds(PLAIN.merged if merges else PLAIN)
        times = [steps * self.step_seconds(PLAIN), steps * plain + self.costs.set_up_seconds]
        other = MOST_XLA._replace(families=frozenset({Family.PRODUCTS}))
        for variant in [MOST_XLA, other] + [MOST_XLA.merged] * merges:
            for count, share in enumerate(itertools.accumulate(self.shapes), 1):
                work = count * self.compiling * (1 + IN_PYTHON * (self.folds - 1))
                delay = work * (1 if self.asks_for_xla else self.delay_share)
                early = min((work - delay) / plain, steps)
                later = share * self.step_seconds(variant) + (1 - share) * plain
                times.append(delay + early * plain + (steps - early) * later)
        return self.fixed + min(times[2 * self.asks_for_xla :])


def random_job(seed):
    draw = random.Random(seed)

    def between(low, high):
        return math.exp(draw.uniform(math.log(low), math.log(high)))

    ops, call = int(between(100, 6000)), draw.uniform(2e-4, 6e-4)
    work, has_a_gpu = min(ops * between(1e-6, 1e-4), 0.2), draw.random() < 0.3
    folds, calls = draw.choice([(1, 1), (1, 1), (1, 1), (5, 1), (1, 30)])
    lengths = [1 / place for place in range(1, draw.choice([8, 25]))]
    shapes = draw.choice([(1.0,), (1.0,), (0.98, 0.02), tuple(x / sum(lengths) for x in lengths)])
    return Job(
        ops,
        call,
        work,
        xla=between(0.5, 5),
        other_plan=draw.choice([0.8, 0.9, 1.0, 1.25]),
        slowness=between(0.75, 1.3),
        noise=draw.uniform(0.02, 0.2),
        cores=draw.choice([2, 2, 16]),
        has_a_gpu=has_a_gpu,
        asks_for_xla=has_a_gpu and draw.random() < 0.7,
        folds=folds,
        calls=calls,
        steps=max(int(between(1, 600) / (work + call) / folds / calls), 1),
        is_known=draw.random() < 0.6,
        can_merge=draw.random() < 0.6,
        shapes=shapes,
    )


class Run:
    """What the runtime does, with numbers in place of TensorFlow."""

    def __init__(self, job, seed=0):
        self.job, self.draw, self.ledger = job, random.Random(seed), Ledger()
        self.now, self.asked_for, self.works = job.fixed, 0.0, []
        search, serials = Search(), itertools.count(1)
        self.compiled = {}
        for _ in range(job.folds):
            self.state = State(
                Strategy.TIMED, job.costs, self.ledger, script_uses_xla=job.asks_for_xla
            )
            advance(
                self.state,
                events.Recalled(dataclasses.replace(search, compiled=dict(self.compiled))),
            )
            self.running, self.without_a_route = None, set()
            for _ in range(job.calls):
                self.call(next(serials))
            search = self.state.search

    def call(self, serial):
        job, left = self.job, self.job.steps
        while left:
            (shape,) = self.draw.choices(range(len(job.shapes)), job.shapes)
            outlook = Outlook(serial, left, left) if job.is_known else Outlook(serial)
            self.begin(shape, outlook, room=1000 * (job.can_merge and left >= 3 and not shape))
            order = route(self.state)
            variant = order.merged if order.merged and left >= 3 else order.single
            block = self.state.search.block if variant.is_merged else 1
            steps = min(max(order.steps, block), left)
            self.without_a_route.discard(shape)
            if self.without_a_route or ((race := self.state.race) and not race.is_for(shape)):
                steps = min(block, left)  # The scheduler sees another shape's very next step.
            left -= self.run(variant, shape, steps)
            if order.is_timed:
                seconds = job.step_seconds(variant) * self.draw.lognormvariate(0, job.noise)
                advance(self.state, events.StepTimed(variant, shape, seconds))
            # Meanwhile, the other shapes have taken their own routes.
            for other, share in enumerate(job.shapes):
                wanted = (steps - 1) * share / job.shapes[shape] + self.draw.random()
                if other != shape and (count := min(int(wanted), left)):
                    left -= self.run(self.state.champion(other), other, count)
        advance(self.state, events.JobEnded())

    def run(self, variant, shape, steps):
        seconds = steps * self.job.step_seconds(variant) + SECONDS_OF_A_LOOK * (not shape)
        if self.running:
            share = self.job.delay_share
            overlap = min(max(self.running[0] - self.now, 0), seconds / (1 - share))
            seconds += overlap * share
        self.now += seconds
        advance(self.state, events.StepsRan(variant, shape, steps))
        return steps

    def begin(self, shape, outlook, room):
        state = self.state
        if self.running and self.running[0] <= self.now:
            advance(state, self.running[1])
            self.running, self.without_a_route = None, set(range(len(self.job.shapes)))
        is_asked = self.job.asks_for_xla and not state.total.steps
        priority = Priority.NOW if is_asked else Priority.WHEN_EARNED
        while work := advance(
            state, events.StepBegins(shape, self.now, outlook, priority, room, not self.running)
        ):
            self.works.append(work)
            event = self.result_of(work, shape)
            if work.is_beside_steps:
                self.running = self.now + event.seconds, event
            else:
                self.now += event.seconds
                self.asked_for += event.seconds * is_asked
                advance(state, event)

    def result_of(self, work, shape):
        job, variant = self.job, work.variant
        coverage = self.state.coverage_of(variant)._replace(surveyed=None)
        if work.task is Task.PLAN:
            return events.Planned(MOST_XLA, (Family.PRODUCTS,), job.compiling * IN_PYTHON / 2)
        if work.task in (Task.SURVEY, Task.SPOT_CHECK):
            return events.WorkDone(coverage, 5 * job.step_seconds(PLAIN))
        if variant.is_merged and variant.families:
            return events.WorkDone(Coverage(is_closed=True), 0.0)
        seconds = job.costs.set_up_seconds
        if variant.uses_xla and (job.costs.compiles_blocks or not variant.is_merged):
            shapes = self.compiled.get(variant, frozenset())
            seconds = job.compiling * (IN_PYTHON / 2 + (1 - IN_PYTHON) * (shape not in shapes))
            self.compiled[variant] = shapes | {shape}
        ready = coverage._replace(ready=coverage.ready | {shape})
        return events.WorkDone(ready, seconds, job.step_seconds(PLAIN))

    @property
    def regret(self):
        return self.now / self.job.best_in_hindsight

    @property
    def excess(self):
        """The seconds by which it has broken the promise, if that is positive."""
        return self.now - self.asked_for - (1.1 * self.job.unguarded + 0.3)


if __name__ == "__main__":
    runs = [Run(random_job(seed), seed) for seed in range(1000)]
    print("Over the best in hindsight:", statistics.mean(run.regret for run in runs))
    print("Over unguarded:", statistics.mean(run.now / run.job.unguarded for run in runs))
    print("Broken promises:", sum(run.excess > 0 for run in runs))
    for key in ("excess", "regret"):
        for run in sorted(runs, key=lambda run: -getattr(run, key))[:5]:
            job = dataclasses.replace(run.job, shapes=len(run.job.shapes))
            print(f"{key} {getattr(run, key):.2f}, {run.now:.1f} s: {job}")
