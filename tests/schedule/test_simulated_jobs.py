"""The scheduler alone, on simulated jobs."""

import dataclasses
import statistics

import pytest
from simulation import Job, Run, random_job
from support import run_python

from keras_xla_guard._schedule import events
from keras_xla_guard._schedule.events import Coverage, Task
from keras_xla_guard._schedule.race import Race
from keras_xla_guard._schedule.routes import route
from keras_xla_guard._schedule.scheduler import advance
from keras_xla_guard._schedule.variants import MOST_XLA, PLAIN


def compilations(run):
    return [w.variant for w in run.works if w.variant.uses_xla and w.task is Task.PREPARE]


def test_a_thousand_jobs_are_near_the_best_in_hindsight_and_none_is_slower_than_promised():
    runs = [Run(random_job(seed), seed) for seed in range(1000)]
    assert statistics.mean(run.regret for run in runs) <= 1.15
    assert [run.job for run in runs if run.excess > 0] == []


def test_a_short_job_compiles_nothing_and_a_long_one_ends_on_the_fastest_variant():
    assert not compilations(Run(Job(steps=200)))
    assert Run(Job(work=1e-3, steps=10**6, can_merge=True)).state.leader == MOST_XLA.merged
    assert Run(Job(xla=1.1, other_plan=1.5, steps=10**6)).state.leader.families


def test_folds_and_repeated_calls_count_as_one_job():
    once = Job(steps=600)
    assert not compilations(Run(once))
    for changes in ({"folds": 20}, {"calls": 20}):
        assert Run(dataclasses.replace(once, **changes)).state.leader == MOST_XLA


def test_a_clear_loss_ends_within_a_few_steps_and_spares_its_kin():
    run = Run(Job(work=2e-3, xla=0.4, steps=10**6, can_merge=False))
    assert run.state.leader == PLAIN and compilations(run).count(MOST_XLA) == 1
    race = Race(PLAIN, MOST_XLA, ())
    for _ in range(4):
        race.record(race.turn, 2.0 if race.turn == MOST_XLA else 1.0)
    assert race.ratio() == pytest.approx(2)


@pytest.mark.parametrize("is_reported", [True, False])
def test_a_race_in_which_xla_is_never_timed_ends(is_reported):
    state = Run(Job(steps=10)).state
    state.coverage[MOST_XLA], state.race = Coverage(frozenset([0])), Race(PLAIN, MOST_XLA, 0)
    state.checks_results, race = False, state.race
    for _ in range(200):
        advance(state, events.StepBegins(0, 1.0))
        if is_reported and route(state).single.uses_xla:
            advance(state, events.HeldBack(MOST_XLA, True))
        advance(state, events.StepsRan(PLAIN, 0, 1))
    assert state.race is not race and state.leader == PLAIN


def test_the_scheduler_imports_no_tensorflow():
    code = "import sys, keras_xla_guard._schedule.scheduler; print('tensorflow' in sys.modules)"
    assert run_python(code).strip() == "False"
