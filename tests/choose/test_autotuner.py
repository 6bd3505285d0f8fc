"""The search for a plan, driven with plain numbers."""

import numpy as np
import pytest
from support import run_python

from keras_xla_guard._choose.autotuner import Autotuner, Search, State
from keras_xla_guard._choose.choice import MOST_XLA, PLAIN, Choice, Family
from keras_xla_guard._choose.race import Race

NO_LOOPS, NO_PRODUCTS = (Choice(frozenset({each})) for each in (Family.LOOPS, Family.PRODUCTS))
NEITHER = NO_LOOPS.toggled(Family.PRODUCTS)
SEARCH = Search(MOST_XLA, (Family.LOOPS, Family.PRODUCTS))


def tune(tuner, seconds, races=9):
    """Returns the challengers, in order. A plan without a time cannot be built."""
    raced = []
    while tuner.state is State.WAITING and len(raced) < races:
        raced.append(tuner.next_candidate)
        tuner.prepare(raced[-1])
        if raced[-1] in seconds:
            tuner.start_race()
        else:
            tuner.drop_challenger()
        while tuner.state is State.RACING:
            tuner.record(tuner.turn, (), seconds[tuner.turn])
    return raced


def test_each_family_is_tried_on_the_best_plan_so_far():
    tuner = Autotuner(SEARCH, PLAIN)
    assert tune(tuner, {PLAIN: 10, MOST_XLA: 12, NO_LOOPS: 9, NEITHER: 9.5}) == [
        MOST_XLA,
        NO_LOOPS,
        NEITHER,
    ]
    assert (tuner.champion, tuner.state) == (NO_LOOPS, State.SETTLED)
    assert tuner.search.share(NO_LOOPS) == pytest.approx(0.9)


@pytest.mark.parametrize("xla_seconds, winner", [(12, MOST_XLA), (16, PLAIN)])
def test_a_plan_whose_steps_can_merge_may_be_a_little_slower_singly(xla_seconds, winner):
    tuner = Autotuner(Search(MOST_XLA, (Family.PRODUCTS,)), PLAIN)
    tuner.expect_merging(MOST_XLA, 0.65)
    tune(tuner, {PLAIN: 10, MOST_XLA: xla_seconds, NO_PRODUCTS: 11})
    assert tuner.champion == tuner.search.fastest == winner
    assert tuner.search.share(MOST_XLA) == pytest.approx(xla_seconds / 10)


def test_a_tie_goes_to_the_champion():
    tuner = Autotuner(Search(MOST_XLA, ()), PLAIN)
    tune(tuner, {PLAIN: 10, MOST_XLA: 9.9})
    assert tuner.champion == tuner.search.fastest == PLAIN


def test_a_step_that_starts_in_xla_still_meets_plain():
    tuner = Autotuner(Search(MOST_XLA, ()), MOST_XLA)
    assert tune(tuner, {PLAIN: 1, MOST_XLA: 2}) == [PLAIN] and tuner.champion == PLAIN


def test_a_plan_that_cannot_be_built_is_passed_over():
    tuner = Autotuner(SEARCH, PLAIN)
    assert tune(tuner, {PLAIN: 10, MOST_XLA: 11, NO_PRODUCTS: 9})[1:] == [NO_LOOPS, NO_PRODUCTS]
    assert tuner.champion == NO_PRODUCTS


def test_a_search_goes_on_where_another_stopped():
    seconds, first = (
        {PLAIN: 10, MOST_XLA: 9, NO_LOOPS: 11, NO_PRODUCTS: 8},
        Autotuner(SEARCH, PLAIN),
    )
    tune(first, seconds, races=2)
    second = Autotuner(first.search, first.search.fastest)
    assert second.champion == MOST_XLA and tune(second, seconds) == [NO_PRODUCTS]


def test_a_race_sees_through_noise_and_changing_shapes():
    generator, race = np.random.default_rng(0), Race()
    for step in range(150):
        length = 1 + step % 5
        stall = 10 if generator.random() < 0.1 else generator.uniform(0.9, 1.1)
        race.record(race.turn, length, 1e-3 * length * stall * (0.8 if race.turn else 1))
        if race.ratio():
            break
    assert race.ratio() == pytest.approx(0.8, abs=0.08)


def test_it_needs_no_tensorflow():
    code = "import sys, keras_xla_guard._choose.autotuner; print('tensorflow' in sys.modules)"
    assert run_python(code).strip() == "False"


def test_a_plan_that_is_far_ahead_still_tries_more_xla():
    guess = Choice(frozenset({Family.CONVOLUTIONS}))
    tuner = Autotuner(Search(guess, (Family.PRODUCTS, Family.CONVOLUTIONS)), PLAIN)
    tuner.prepare(tuner.next_candidate)
    tuner.start_race()
    while tuner.state is State.RACING:
        tuner.record(tuner.turn, (), 2.0 if tuner.turn == PLAIN else 1.0)
    assert (tuner.champion, tuner.next_candidate) == (guess, Choice())


@pytest.mark.parametrize(("seconds", "races"), [(5, 1), (9, 2)])
def test_a_plan_in_parts_is_compiled_again_as_a_whole_only_if_it_gains_little(seconds, races):
    in_parts = Choice(frozenset({Family.IN_PARTS}))
    tuner = Autotuner(Search(in_parts, (Family.IN_PARTS,)), PLAIN)
    raced = tune(tuner, {PLAIN: 10, in_parts: seconds, MOST_XLA: 9.5})
    assert raced == [in_parts, MOST_XLA][:races]
