import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    assert_compiles_whole,
    assert_runs_outside,
    ids,
    normal,
    run_both,
    with_gradient,
)

from keras_xla_guard import guard
from keras_xla_guard._compat import tf_internals

pytestmark = [pytest.mark.core, pytest.mark.usefixtures("determinism")]


def with_ties(*shape):
    return np.round(normal(*shape))


@pytest.mark.parametrize(
    "shape, window, strides, padding",
    [
        ((2, 9, 3), 2, 2, "VALID"),
        ((2, 9, 3), 3, 1, "SAME"),
        ((2, 7, 8, 3), 2, 2, "VALID"),
        ((2, 7, 8, 3), 3, 2, "SAME"),
        ((2, 7, 8, 3), (2, 3), (3, 1), "SAME"),
        ((1, 4, 5, 4, 2), 2, 2, "SAME"),
    ],
)
def test_the_pooling_gradient_is_rewritten_exactly(shape, window, strides, padding):
    pool = with_gradient(lambda x: tf.nn.max_pool(x, window, strides, padding))
    # On a tie, the plain 3-D kernel gives the gradient to every maximum.
    x = with_ties(*shape) if len(shape) < 5 else normal(*shape)
    assert_compiles_whole(pool, x, finding="pooling-rewritten")


@pytest.mark.parametrize("setting", ["auto", "keep"])
def test_a_window_too_large_to_rewrite_runs_outside(setting):
    pool = with_gradient(lambda x: tf.nn.max_pool2d(x, 12, 1, "VALID"))
    x = with_ties(1, 14, 14, 1)
    assert_runs_outside(pool, x, op="MaxPoolGrad", because="positions", determinism=setting)


def test_relax_warns_and_restores_the_setting(caplog):
    pool = with_gradient(lambda x: tf.nn.max_pool2d(x, 2, 2, "VALID"))
    signature = [tf.TensorSpec([None, 4, 4, 1])]
    calls = normal(2, 4, 4, 1), normal(3, 4, 4, 1)
    guarded = run_both(pool, *calls, signature=signature, determinism="relax")
    assert ids(guarded) == {"determinism-relaxed"} and "determinism-relaxed" in caplog.text
    assert tf_internals.is_deterministic()


def test_two_seeded_runs_are_bit_identical():
    def weights():
        keras.utils.set_random_seed(3)
        body = [
            keras.layers.Conv1D(4, 3),
            keras.layers.MaxPooling1D(3, 2),
            keras.layers.Dropout(0.2),
        ]
        model = guard(keras.Sequential([*body, keras.layers.Flatten(), keras.layers.Dense(1)]))
        model.compile("adam", "mse")
        model.fit(normal(16, 12, 2), normal(16, 1), batch_size=8, epochs=3, verbose=0)
        return [weight.tobytes() for weight in model.get_weights()]

    assert weights() == weights()
