"""Pipelined steps, whose flags the host reads late, give plain's weights, logs and errors.

PIPELINES=200 draws more of them.
"""

import os
import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, ids, normal

from keras_xla_guard import guard, report
from keras_xla_guard._executors.pipelined import Pipeline

pytestmark = pytest.mark.gpu
STEPS, BATCH, WORDS = 48, 4, 10


@pytest.fixture
def looks(monkeypatch):
    """For each time that the host has waited for flags, how many steps it had launched."""
    counts, results = [], Pipeline.results
    monkeypatch.setattr(Pipeline, "results", lambda self: counts.append(len(self)) or results(self))
    return counts


class Checked(keras.layers.Layer):
    def call(self, x):
        # Without this order, plain may update some weights before its check raises.
        with tf.control_dependencies([tf.debugging.assert_equal(x > 100, False, "too large")]):
            return tf.identity(x)

    def compute_output_shape(self, shape):
        return shape


def new_model(is_guarded, mode="auto"):
    keras.utils.set_random_seed(0)
    stack = [keras.layers.Dense(8, "tanh"), keras.layers.Dropout(0.2)]
    pooled = [keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(WORDS, "softmax")]
    model = keras.Sequential([keras.Input((None, 3)), Checked(), *stack, *pooled])
    model.compile("sgd", "sparse_categorical_crossentropy", jit_compile=is_guarded)
    return guard(model, mode=mode, verbose=0) if is_guarded else model


def rows(steps, dtype="int64"):
    labels = np.arange(steps * BATCH) * 7 % WORDS
    return normal(steps * BATCH, 12, 3), labels.astype(dtype)


def dataset(x, y, lengths=(12,), broken=-1):
    def cut(number, batch):
        tf.debugging.assert_none_equal(number, np.int64(broken), message="unreadable")
        return batch[0][:, : tf.gather(lengths, number % len(lengths))], batch[1]

    with tf.device("CPU:0"):
        batches = tf.data.Dataset.from_tensor_slices((x, y)).batch(BATCH)
        return tf.data.Dataset.zip(tf.data.Dataset.range(len(batches)), batches).map(cut)


def outcome(model, draw):
    (x, y), step = rows(STEPS), draw.randrange(2, STEPS)
    event = draw.choice(["nan", "nan that stops", "failed check", "error in the data"])
    x[step * BATCH, 0] = {"failed check": 1000, "error in the data": 0}.get(event, np.nan)
    lengths, data = draw.choice([(12,), (5, 12, 9, 7, 11)]), {"x": x, "y": y, "batch_size": BATCH}
    if event == "error in the data" or draw.random() < 0.5:
        data = {"x": dataset(x, y, lengths, step if event == "error in the data" else -1)}
    callbacks = [keras.callbacks.TerminateOnNaN()] if event == "nan that stops" else []
    try:
        seen = model.fit(**data, shuffle=False, verbose=0, callbacks=callbacks).history
    except tf.errors.InvalidArgumentError as error:
        seen = [word in error.message for word in ("too large", "unreadable")]
        # Plain may or may not count the step that fails.
        assert int(model.optimizer.iterations.numpy()) in (step, step + 1)
        return seen, model.get_weights()
    return seen, model.get_weights(), int(model.optimizer.iterations.numpy())


@pytest.mark.parametrize("seed", range(int(os.environ.get("PIPELINES", 8))))
def test_whatever_happens_at_any_step_is_as_in_plain(seed, looks):
    expected = outcome(new_model(False), random.Random(seed))
    model = new_model(True, "xla" if seed % 2 else "auto")
    assert_close(outcome(model, random.Random(seed)), expected, rtol=1e-3, atol=1e-5)
    assert "guard-fault" not in ids(model) and looks, report(model)


def test_a_stop_ends_the_pipeline_after_the_running_step(monkeypatch):
    guarded, launch, launched = new_model(True, "xla"), Pipeline.launch, []

    def stop_at_the_tenth(*arguments):
        launched.append(1)
        guarded.stop_training = len(launched) >= 10
        return launch(*arguments)

    monkeypatch.setattr(Pipeline, "launch", stop_at_the_tenth)
    x, y = rows(STEPS)
    history = guarded.fit(x, y, BATCH, shuffle=False, verbose=0).history
    steps, plain = int(guarded.optimizer.iterations.numpy()), new_model(False)
    assert len(launched) == 10 and steps < 14
    expected = plain.fit(x[: steps * BATCH], y[: steps * BATCH], BATCH, shuffle=False, verbose=0)
    assert_close([history, guarded.get_weights()], [expected.history, plain.get_weights()], 1e-3)


@pytest.mark.parametrize(
    "dtype, lengths",
    [("uint8", (12,)), ("int32", (12,)), ("int64", (12,)), ("float32", (5, 12, 9, 7, 11))],
)
def test_unwatched_steps_seldom_wait_for_their_flags(dtype, lengths, looks):
    model, data = new_model(True, "xla"), dataset(*rows(256, dtype), lengths)
    model.fit(data, shuffle=False, verbose=0)
    looks.clear()
    model.fit(data, shuffle=False, verbose=0)
    single_steps = 256 - sum(looks)
    assert np.count_nonzero(looks) + single_steps <= 32


def test_evaluate_and_predict_are_pipelined_too(looks):
    (x, y), results = rows(STEPS), []
    x[90] = np.nan
    for model in (new_model(False), new_model(True, "xla")):
        results.append([model.evaluate(x[:80], y[:80], BATCH, 0), model.predict(x, BATCH, 0)])
    assert_close(results[1], results[0], rtol=1e-3)
    assert sum(looks) > STEPS


def test_a_bad_index_does_what_the_devices_own_kernel_does():
    def outcome_of(function):
        function(tf.constant([0, 1]))
        try:
            return function(tf.constant([0, 7])).numpy().tolist()
        except tf.errors.InvalidArgumentError:
            return "raises"

    def step(ids):
        return tf.gather(table, ids) * 2 + 1

    table = tf.constant([1.0, 2.0, 3.0])
    assert outcome_of(guard(step, mode="xla", verbose=0)) == outcome_of(tf.function(step))
