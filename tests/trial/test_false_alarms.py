"""Rounding that the model itself amplifies raises no alarm and moves no op."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_compiles_whole, ids, normal, only_function

from keras_xla_guard import guard
from keras_xla_guard._trial import narrowing


@pytest.mark.parametrize(
    "policy, batch, length", [("mixed_bfloat16", 32, 256), ("float32", 640, 64)]
)
def test_a_bias_before_batch_normalization(policy, batch, length, monkeypatch):
    monkeypatch.delattr(narrowing, "find_wrong_op")  # It would cost a second compilation.
    keras.utils.set_random_seed(0)
    stack = [keras.Input((length, 4))]
    for filters in (16, 32):
        stack += [keras.layers.Conv1D(filters, 5, padding="same", dtype=policy)]
        stack += [keras.layers.BatchNormalization(dtype=policy), keras.layers.ReLU(dtype=policy)]
    model = keras.Sequential([*stack, keras.layers.Conv1D(1, 1, activation="sigmoid")])
    model.compile(keras.optimizers.AdamW(clipnorm=1.0), "binary_crossentropy")
    x = normal(batch, length, 4)
    guard(model, mode="xla", verbose=0).train_on_batch(x, (x[..., :1] > 0).astype("float32"))
    assert not ids(model) and only_function(model).verified


def chain(x):
    for _ in tf.range(300):
        x = 3 * tf.sin(1.3 * x + 0.2) + tf.tanh(x)
    return x


@pytest.mark.core
@pytest.mark.parametrize(
    "start", [np.arange(8), np.zeros(8), normal(8)], ids=["whole", "zero", "any"]
)
def test_a_chaotic_loop(start):
    guarded = guard(chain, mode="xla", verbose=0)
    guarded(np.float32(start))
    assert not ids(guarded) and only_function(guarded).verified


@pytest.mark.core
def test_a_chaotic_loop_is_still_judged_by_its_body(miscompile):
    miscompile("Tanh", lambda op, x: op.keep(x)[0] * 1.1)
    guarded = guard(chain, mode="xla", verbose=0)
    for _ in range(2):
        guarded(normal(8))
    assert ("wrong-result", "Tanh") in {
        (each.id, each.op) for each in only_function(guarded).findings
    }


@pytest.mark.core
def test_a_scalar_of_bfloat16_is_compared():
    assert_compiles_whole(lambda x: tf.reduce_sum(x**2), tf.constant([1, 2], tf.bfloat16))
