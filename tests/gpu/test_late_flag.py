"""A GPU's blocks of steps, run by the CPU's XLA: the host reads the flag only at a block's end."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import ids, normal, small_model, train_both

from keras_xla_guard._diagnose.target import Target
from keras_xla_guard._runtime.routes import Route

X, Y = normal(256, 4), normal(256, 1, seed=1)


@pytest.fixture(autouse=True)
def chained(monkeypatch):
    """Lists how many steps have run in blocks."""
    counts, take_counts = [], Route.take_counts

    def counted(route):
        for variant, steps in take_counts(route):
            counts.extend([steps] * (variant.is_merged and variant.uses_xla))
            yield variant, steps

    monkeypatch.setattr(Target, "queues_work", True)
    monkeypatch.setattr(Route, "take_counts", counted)
    return counts


def fit(model, x, y=Y, **options):
    return model.fit(x, y, 4, shuffle=False, verbose=0, **options).history


@pytest.mark.core
@pytest.mark.parametrize("mode", ["auto", "xla"])
def test_blocks_start_at_once_and_train_as_plain_does(mode, chained):
    def build():
        return small_model(keras.layers.Dropout(0.2), jit_compile=False)

    def train(model):
        model.jit_compile = "make_train_function" in vars(model)
        return fit(model, X, epochs=2)

    model = train_both(build, train, mode=mode)
    assert sum(chained) > 80 and "steps-merged" in ids(model)


@pytest.mark.parametrize("step", [9, 40, 63])
@pytest.mark.parametrize("stops", [False, True])
def test_a_nan_at_any_step_gives_plains_result(step, stops, chained):
    x = X.copy()
    x[4 * step] = np.nan

    def train(model):
        history = fit(model, x, callbacks=[keras.callbacks.TerminateOnNaN()] * stops)
        return history, int(model.optimizer.iterations)

    train_both(small_model, train)
    assert chained


@pytest.mark.parametrize("step", [9, 40, 63])
def test_a_bad_id_raises_plains_error_and_no_later_step_has_written(step, chained):
    tokens = np.random.default_rng(0).integers(10, size=(256, 3))
    tokens[4 * step] = 10

    def build():
        stack = [keras.layers.Embedding(10, 4), keras.layers.Flatten(), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((3,), dtype="int64"), *stack])
        model.compile("sgd", "mse", jit_compile=False)
        return model

    def train(model):
        with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
            fit(model, tokens)
        assert int(model.optimizer.iterations) in (step, step + 1)
        model.optimizer.iterations.assign(step)  # Plain may count the step that fails.

    train_both(build, train)
    assert chained
