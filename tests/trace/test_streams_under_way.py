"""Guarding or unguarding a step that has run does not make it draw the same noise again."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, ids

from keras_xla_guard import guard, unguard

pytestmark = pytest.mark.core

ROWS = np.zeros((2, 3), "float32")
SAMPLERS = {"normal": lambda: tf.random.normal([3]), "gamma": lambda: tf.random.gamma([3], 2.0)}


def noisy_model(sampler):
    keras.utils.set_random_seed(0)
    noise = keras.layers.Lambda(lambda x: tf.sin(x + SAMPLERS[sampler]()), output_shape=(3,))
    model = keras.Sequential([keras.Input((3,)), noise])
    model.jit_compile = False
    return model


def draws(sampler, *changes):
    model, drawn = noisy_model(sampler), []
    for change in changes:
        change(model)
        drawn += [model.predict(ROWS, verbose=0) for _ in range(2)]
    return model, drawn


def stay(model):
    pass


def in_xla(model):
    return guard(model, mode="xla", verbose=0)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize(
    "changes",
    [
        (stay, guard, unguard),
        (stay, in_xla, guard),
        (in_xla, unguard, in_xla),
        (guard, unguard, stay),
        (in_xla, guard, stay),
    ],
)
def test_a_model_goes_on_with_the_unguarded_stream(sampler, changes):
    assert_close(draws(sampler, *changes)[1], draws(sampler, stay, stay, stay)[1], atol=1e-5)


def test_a_function_goes_on_with_its_stream_when_guarded_or_unguarded():
    def drawn(first, change):
        tf.random.set_seed(0)
        function = first(lambda: tf.sin(tf.random.normal([3])))
        before = function()
        return before, (changed := change(function))(), changed

    expected = drawn(tf.function, lambda function: function)[:2]
    assert_close(drawn(in_xla, unguard)[:2], expected, atol=1e-5)
    for late_guard in (guard, in_xla):
        *actual, guarded = drawn(tf.function, late_guard)
        assert_close(actual, expected)
        assert "stream-under-way" in ids(guarded)
