"""Data that sits exactly on a threshold falls on plain's side."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import (
    assert_compiles_whole,
    assert_runs_outside,
    ids,
    normal,
    run_both,
    small_model,
    train_both,
    with_gradient,
)

from keras_xla_guard import guard
from keras_xla_guard._rewrite import prepare, thresholds

pytestmark = pytest.mark.core

READINGS = (np.arange(350, 606).reshape(64, 4) / 10).astype("float32")
COUNTS = np.tril(np.ones((41, 41), "float32"))
EXACT = {"rtol": 0, "atol": 0}


def in_a_loop(x):
    return tf.map_fn(lambda row: tf.floor(row * 10.0 + -350.0), x)


def around_a_branch(x):
    scaled = tf.cond(x[0, 0] > 0, lambda: x * 10.0, lambda: x)
    return tf.floor(scaled + -350.0)


INSIDE = {
    "floor": lambda x: tf.floor(x * 10.0 + -350.0),
    "cast": lambda x: tf.cast(x * 10.0 + -350.0, tf.int32),
    "bins": lambda x: tf.raw_ops.Bucketize(input=x * 10.0 + -350.0, boundaries=[*range(256)]),
    "mask": lambda x: tf.not_equal(x * 0.025 + -1.0, 0.0),
    "sign": lambda x: tf.sign(x * 0.025 + -1.0),
    "regrouped constants": lambda x: tf.floor((x - 32.0) * 50.0 / 9.0 * 9.0),
    "regrouped offsets": lambda x: tf.math.ceil((x * 10.0 + 0.3) - 350.3),
    "a size as divisor": lambda x: tf.floor(x * 30.0 / tf.cast(tf.size(x[0, :3]), "float32")),
    "a divisor from the data": lambda x: tf.floor(x / x[:1, :1] * 350.0),
    "three channels": lambda x: tf.floor(tf.reduce_mean(x[:, :3], 1) * 10.0),
    "three terms": lambda x: tf.floor(x[:, 0] * 2.99 + x[:, 0] * 5.87 + x[:, 1] * 1.14 + -0.114),
    "moved in between": lambda x: tf.floor(tf.transpose(tf.abs(x * 10.0))[::-1] + -350.0),
    "beside a product": lambda x: tf.floor(tf.concat([x * 10.0, x @ tf.eye(4)], 1) + -350.0)[:, :4],
    "half precision": lambda x: tf.floor(tf.cast(x, "float16") * 10.0 + -350.0),
    "double precision": lambda x: tf.floor(tf.round(tf.cast(x, "float64") * 10) / 10 * 10 + -350),
    "in a loop": in_a_loop,
    "around a branch": around_a_branch,
}


@pytest.mark.parametrize("name", INSIDE)
def test_arithmetic_ahead_of_a_threshold_rounds_as_plain_does(name):
    assert_compiles_whole(INSIDE[name], np.ones_like(READINGS), READINGS, **EXACT)


@pytest.mark.parametrize("share", [1.0, 0.5, 20 / 41])
def test_a_mean_of_whole_numbers_is_a_true_quotient(share):
    assert_compiles_whole(lambda x: tf.reduce_mean(tf.cast(x > 0, "float32"), 1) >= share, COUNTS)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize("window", [3, 7])
def test_average_pooling_divides_its_sum(padding, window):
    image = (np.random.default_rng(0).integers(8, 11, (4, 12, 12, 2)) / 10).astype("float32")
    image[:2] = 1

    def levels(x):
        return tf.floor(tf.nn.avg_pool2d(x, window, 2, padding) * 10.0)

    assert_compiles_whole(levels, image, **EXACT)


@pytest.mark.parametrize(
    ("op", "function"),
    [
        ("Log", lambda x: tf.floor(tf.math.log(10.0 ** tf.round(x % 9)) / tf.math.log(10.0))),
        ("Mean", lambda x: tf.floor(tf.reduce_mean(tf.reshape(x, [-1, 16]), 1) * 20.0)),
    ],
)
def test_what_only_the_plain_kernel_rounds_alike_runs_outside(op, function):
    assert_runs_outside(lambda x: tf.sin(function(x)), READINGS, op=op, because="a bin")


def test_the_slope_at_a_kink_is_plains():
    run_both(
        with_gradient(lambda x: tf.nn.relu(x * 0.025 + -1.0)), np.ones_like(READINGS), READINGS
    )


def test_a_variable_that_a_later_step_compares_is_exact():
    def run(wrap):
        clock = tf.Variable(0.0)

        def tick(x):
            whole = tf.floor(clock)
            clock.assign(x * 10.0 + -350.0)
            return whole

        step = wrap(tick)
        return [float(step(tf.constant(x))) for x in READINGS.ravel()]

    assert run(lambda step: guard(step, mode="xla", verbose=0)) == run(tf.function)


@pytest.mark.parametrize(
    "cut",
    [
        lambda: [layers.Discretization([float(n) for n in range(256)]), layers.Embedding(257, 2)],
        lambda: [
            layers.Normalization(mean=[0.3] * 4, variance=[9.0] * 4),
            layers.Discretization([(n - 0.3) / 3 for n in range(256)]),
            layers.Embedding(257, 2),
        ],
        lambda: [layers.Reshape((4, 1)), layers.Masking(51.0), layers.GlobalAveragePooling1D()],
    ],
    ids=["bins", "normalized bins", "mask"],
)
def test_rescaled_features_predict_as_plain(cut):
    def build():
        rescale = layers.Rescaling(10.0, offset=-350.0)
        return keras.Sequential([keras.Input((4,)), rescale, *cut(), layers.Flatten()])

    model = train_both(build, lambda model: model.predict(READINGS, verbose=0))
    assert not ids(model) & {"wrong-result", "exact-rounding"}


def test_stored_statistics_ahead_of_bins():
    def build():
        model = keras.Sequential([keras.Input((4,)), layers.BatchNormalization(epsilon=0.0)])
        model.set_weights([np.full(4, each, "float32") for each in (1, 0, 35, 0.01)])
        model.add(layers.Discretization([float(n) for n in range(256)]))
        return model

    train_both(build, lambda model: model.predict(READINGS, verbose=0))


def test_no_moved_input_excuses_a_wrong_side(miscompile):
    miscompile("Mul", lambda op, x, y: x * y * (1 - 2.0**-23))
    assert "wrong-result" in ids(run_both(INSIDE["floor"], READINGS, **EXACT))


def test_a_network_with_relu_and_dropout_gets_no_exact_op(monkeypatch):
    found = []

    def spy(graph):
        found.append(thresholds.find_thresholds(graph))
        return found[-1]

    monkeypatch.setattr(prepare, "find_thresholds", spy)
    train_both(
        lambda: small_model(layers.Dropout(0.1), layers.Dense(4), layers.ReLU()),
        lambda model: model.fit(normal(8, 4), normal(8, 1), verbose=0),
    )
    assert found and not any(each.exact or each.need_plain_kernel for each in found)
