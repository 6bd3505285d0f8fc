"""Random models, changed between calls in any way: `model(x)` stays the eager call's.

MODELS=200 draws more of them.
"""

import os
import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from support import assert_close, ids, normal

from keras_xla_guard import guard, report
from keras_xla_guard._entry.traced_call import TracedCall

pytestmark = pytest.mark.core
WIDTH = 4


class Scale(layers.Layer):
    def __init__(self, state):
        super().__init__()
        self.read = lambda: state["gain"]

    def call(self, x):
        return x * self.read()


class Wider(layers.Dense):
    offset = 0.0

    def call(self, x):
        return super().call(x) + self.offset


def reversal(state):
    @tf.custom_gradient
    def reverse(x):
        return tf.identity(x), lambda upstream: -state["gain"] * upstream

    return layers.Lambda(reverse, (None, WIDTH))


# Each takes a symbolic tensor and the Python state that changes will reach.
KERAS_OWN = [
    lambda x, state: layers.Dense(WIDTH, "tanh")(x),
    lambda x, state: layers.Dense(WIDTH, activity_regularizer=state["penalty"])(x),
    lambda x, state: layers.BatchNormalization()(x),
    lambda x, state: layers.LayerNormalization()(x),
    lambda x, state: layers.Dropout(0.3)(x),
    lambda x, state: layers.GaussianNoise(0.1)(x),
    lambda x, state: layers.LeakyReLU(0.2)(x),
    lambda x, state: layers.Conv1D(WIDTH, 2, padding="causal")(x),
    lambda x, state: layers.GRU(WIDTH, return_sequences=True)(x),
    lambda x, state: layers.MultiHeadAttention(1, 2)(x, x),
    lambda x, state: keras.Sequential([layers.Dense(WIDTH), layers.Rescaling(2.0)])(x),
    lambda x, state: x * state["mask"],
    lambda x, state: -ops.log(1 - ops.sigmoid(x) + 1e-3),
]
USERS_OWN = [
    lambda x, state: Scale(state)(x),
    lambda x, state: Wider(WIDTH)(x),
    lambda x, state: reversal(state)(x),
    lambda x, state: layers.Dense(WIDTH, lambda x: x * state["gain"])(x),
]
SETTINGS = {
    "activation": lambda old: keras.activations.softsign,
    "epsilon": lambda old: old * 100,
    "momentum": lambda old: old / 2,
    "negative_slope": lambda old: old + 0.5,
    "offset": lambda old: old + 1,
    "rate": lambda old: old / 2,
    "scale": lambda old: old * 2 if type(old) is float else old,
    "stddev": lambda old: old * 2,
    "trainable": lambda old: not old,
}


def change_something(draw, model, state):
    inner = list(model._flatten_layers(include_self=False))
    settings = [(each, name) for each in inner for name in SETTINGS if hasattr(each, name)]
    for layer, name in draw.sample(settings, min(3, len(settings))):
        setattr(layer, name, SETTINGS[name](getattr(layer, name)))
    match draw.randrange(5):
        case 0:
            state["mask"][draw.randrange(WIDTH)] -= 1
        case 1:
            state["penalty"].l2 *= 3
        case 2:
            model.set_weights([each * 2 for each in model.get_weights()])
        case 3:
            keras.utils.set_random_seed(draw.randrange(9))
    state["gain"] += 1


def one_call(model, ids, training, has_tape):
    """All that the script can see of it."""
    try:
        if not has_tape:
            return model(ids, training=training), list(model.losses)
        with tf.GradientTape() as tape:
            outputs = model(ids, training=training)
            loss = tf.reduce_sum(tf.sin(outputs)) + sum(model.losses)
        gradients = tape.gradient(loss, model.weights)
        kinds = [type(each).__name__ for each in gradients]
        return loss, kinds, [tf.convert_to_tensor(each) for each in gradients if each is not None]
    except (tf.errors.OpError, ValueError) as error:
        return type(error).__name__, "Graph execution" in str(error)


def script(seed, wrap):
    draw = random.Random(seed)
    keras.utils.set_random_seed(seed)
    state = {"gain": 1.0, "mask": np.ones(WIDTH, "float32"), "penalty": keras.regularizers.L2(0.1)}
    parts = draw.choices(KERAS_OWN, k=2) + draw.choices(USERS_OWN, k=seed % 2)
    given = keras.Input((None,), dtype="int32")
    x = layers.Embedding(5, WIDTH, embeddings_initializer="random_normal")(given) * 20
    for part in draw.sample(parts, len(parts)):
        x = part(x, state)
    model, seen = wrap(keras.Model(given, x)), []
    for has_tape in (False, True, False):
        training, length = draw.random() < 0.7, draw.randint(2, 4)
        for step in range(9):
            ids = np.int32(abs(normal(2, length, seed=step)) * 9) % 5
            # A bad index raises on the simulated GPU, and on a card it does not.
            if step == 6 and not tf.config.list_logical_devices("GPU"):
                ids[0, 0] = 7
            if step == 7:
                change_something(draw, model, state)
            seen.append(one_call(model, ids, training, has_tape))
    return model, [seen, [each.numpy() for each in model.variables]]


@pytest.mark.parametrize("seed", range(int(os.environ.get("MODELS", 6))))
def test_guarded_calls_equal_eager_ones(seed, monkeypatch):
    traced, call = [], TracedCall.__call__
    monkeypatch.setattr(TracedCall, "__call__", lambda *given: traced.append(1) or call(*given))
    _, expected = script(seed, lambda model: model)
    model, actual = script(seed, lambda model: guard(model, mode="xla", verbose=0))
    assert_close(actual, expected, rtol=2e-3, atol=2e-3)
    assert "guard-fault" not in ids(model), report(model)
    is_transparent = seed % 2 == 0
    assert bool(traced) == is_transparent, report(model)
