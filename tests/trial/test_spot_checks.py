"""A finite difference that only later batches show is found, and takes the ladder."""

import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, ids, normal

from keras_xla_guard import guard
from keras_xla_guard._schedule import spot_checks
from keras_xla_guard._schedule.backoff import Backoff
from keras_xla_guard._schedule.spot_checks import SpotChecks

pytestmark = pytest.mark.core
MILD, LARGE = np.float32([1, 2, 3, 4]), np.float32([11, 12, 13, 14])


@pytest.fixture(autouse=True)
def _ample_time(monkeypatch, request):
    if "miscompile" in request.fixturenames:
        monkeypatch.setattr(spot_checks, "_SHARE_OF_THE_JOB", 1e6)


STEPS = {
    "one region": lambda x: tf.cos(x) * 2,
    "a branch first taken late": lambda x: tf.cond(x[0] > 5, lambda: tf.cos(x), lambda: x * 2),
    "gated": lambda x: tf.cos(tf.reshape(tf.numpy_function(np.copy, [x], tf.float32), [4])) * 2,
    "pinned": lambda x: tf.cos(x) + 0 * tf.random.gamma([4], 2.0, seed=1),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_lasting_difference_is_found(name, miscompile):
    miscompile("Cos", lambda op, x: op.keep(x)[0] + tf.cast(x > 10, x.dtype))
    guarded = guard(STEPS[name], mode="xla", verbose=0)
    results = [guarded(batch) for batch in [MILD] * 3 + [LARGE] * 60]
    assert ids(guarded) & {"wrong-result", "region-plain"}
    assert_close(results[-10:], [tf.function(STEPS[name])(LARGE)] * 10)


@pytest.mark.parametrize("name", ["one region", "gated"])
def test_a_check_changes_no_bit_of_a_right_run(name, miscompile):
    def run(verify):
        total = tf.Variable(tf.zeros(4))
        step = guard(lambda x: total.assign_add(STEPS[name](x + total)), mode="xla", verify=verify)
        return [step(normal(4, seed=seed)) for seed in range(60)][30:], step

    (checked, step), (unchecked, _) = run(True), run(False)
    assert_close(checked, unchecked, rtol=1e-4)
    assert ids(step) <= {"python-callback"}


@pytest.mark.parametrize("cost", [0.004, 0.3])
def test_checks_grow_rarer_and_take_at_most_a_hundredth(cost):
    checks, seconds, checked = SpotChecks(), 0.0, []
    checks.expect(cost / 2)
    for step in range(1, 200_000):
        seconds += 0.001
        if checks.steps_to_wait(step, seconds) == 0:
            checks.record(step, cost, False)
            checked.append(step)
            assert len(checked) * cost <= 0.0101 * seconds
    gaps = np.diff(checked)
    assert len(checked) >= 4 and np.all(gaps[1:] >= gaps[:-1] - 1)


@pytest.mark.parametrize(
    "period, most_twice, least_in_xla", [(1, 15, 0), (2, 25, 0), (20, 50, 1000)]
)
def test_backing_off(period, most_twice, least_in_xla):
    backoff, twice, in_xla = Backoff(), 0, 0
    for step in range(1000):
        if not backoff.steps_to_wait(step):
            in_xla += 1
            if step % period == 0:
                backoff.record(step)
                twice += 1
    assert twice <= most_twice and in_xla >= least_in_xla
