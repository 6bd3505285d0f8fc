"""Which shapes get a trial, on plain numbers and a hand-drawn graph."""

import pytest
import tensorflow as tf
from drawing import CPU, draw

from keras_xla_guard._build.executable import compile_step
from keras_xla_guard._build.gates import Gates
from keras_xla_guard._partition.plan import Policy
from keras_xla_guard._run import shape_cache
from keras_xla_guard._run.shape_cache import ShapeCache, Sightings, is_due_without_a_clock
from keras_xla_guard._trial.history import RegionHistory
from keras_xla_guard._trial.verify import Decision, Verdict

pytestmark = pytest.mark.core
SHORT, LONG = ((3,),), ((9,),)


def test_the_first_keys_are_due_at_once_and_later_ones_when_they_recur():
    assert is_due_without_a_clock(sightings=1, approved=1)
    assert not is_due_without_a_clock(sightings=1, approved=8)
    assert is_due_without_a_clock(sightings=2, approved=8)


def test_a_key_that_is_never_approved_is_tried_ever_more_rarely():
    cache = ShapeCache(Gates(CPU))
    assert [n for n in range(1, 100) if cache.may_attempt("a")] == [1, 2, 3, 4, 8, 16, 32, 64]


def test_sightings_are_bounded():
    sightings = Sightings()
    for key in range(3 * shape_cache._MOST_REMEMBERED):
        sightings.count(key)
    assert len(sightings._counts) <= shape_cache._MOST_REMEMBERED


@pytest.fixture
def absorb():
    (region,) = compile_step(draw("a = Sin x", results="a"), Policy()).regions.values()
    cache, inputs = ShapeCache(Gates(CPU)), [tf.ones(3)]

    def absorb(signature, decision, is_new_plan=False, **history):
        history = {
            k: v if isinstance(v, bool) else {region.key(inputs)} for k, v in history.items()
        }
        verdict = Verdict(
            decision, Policy(), {region: RegionHistory(**history)}, (), {region: inputs}, (), ""
        )
        cache.absorb(verdict, signature, False, is_new_plan)
        return cache

    return absorb


def test_only_an_approved_signature_is_ready(absorb):
    absorb(SHORT, Decision.APPROVED)
    cache = absorb(LONG, Decision.NOT_NOW)
    assert cache.ready == {SHORT} and cache.is_undecided(LONG) and not cache.is_undecided(SHORT)


@pytest.mark.parametrize("history", [{"refused": 1}, {"is_closed": True}])
def test_a_refusal_is_final(absorb, history):
    assert not absorb(LONG, Decision.NOT_NOW, **history).is_undecided(LONG)


def test_a_new_plan_starts_afresh_but_knows_what_recurs(absorb):
    absorb(SHORT, Decision.APPROVED)
    cache = absorb(LONG, Decision.APPROVED, is_new_plan=True)
    assert cache.ready == {LONG} and cache.sight(SHORT, SHORT) == 2 and cache.sight(5, ((5,),)) == 1
