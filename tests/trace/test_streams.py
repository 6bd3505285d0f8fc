"""A seeded stream starts, and starts again, just when a plain kernel's does."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_xla_guard import guard

pytestmark = [pytest.mark.core, pytest.mark.parametrize("mode", ["auto", "xla"])]


def noisy(x):
    return x * tf.random.uniform([2]) + tf.random.uniform([2], seed=5)


def assert_same_draws(script, mode):
    def draws(wrap):
        tf.random.set_seed(3)
        function = wrap(noisy)
        return script(lambda x=None: function(tf.ones(2) if x is None else x).numpy())

    np.testing.assert_allclose(draws(guard(mode=mode, verbose=0)), draws(tf.function), rtol=1e-6)


@pytest.mark.parametrize(
    "event",
    [keras.backend.clear_session, lambda: tf.random.set_seed(9), lambda: tf.random.uniform([])],
    ids=["clear_session", "set_seed", "eager draw"],
)
def test_across_an_event(event, mode):
    def script(draw):
        before = [draw(), draw()]
        event()
        event()
        return [*before, draw(), draw()]

    assert_same_draws(script, mode)


def test_each_kind_of_tape_has_its_own_stream(mode):
    def script(draw):
        drawn, x = [draw()], tf.ones(2)
        for persistent in (False, True, False, True):
            with tf.GradientTape(persistent=persistent) as tape:
                tape.watch(x)
                drawn.append(draw(x))
        return [*drawn, draw()]

    assert_same_draws(script, mode)


def test_an_unseeded_op_never_repeats_itself(mode):
    tf.random.set_seed(None)
    sample, draws = guard(lambda: tf.random.normal([4]), mode=mode, verbose=0), set()
    for seed in (None, 0, 1, 1):
        tf.random.set_seed(seed)
        draws.add(sample().numpy().tobytes())
    assert len(draws) == 4
