"""Failures that no table foresees, and the promise that nothing happens twice."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    Callback,
    assert_runs_outside,
    ids,
    normal,
    only_function,
    run_both,
    small_model,
    train_both,
)

from keras_xla_guard import guard
from keras_xla_guard._diagnose import errors, kernels

pytestmark = pytest.mark.core


@pytest.fixture
def unknown_ops(monkeypatch):
    """Makes the guard believe that XLA has every kernel, so that only the compiler can tell."""
    monkeypatch.setattr(kernels, "has_xla_kernel", lambda node, device: True)


def unsupported(x):
    return tf.sin(tf.math.special.dawsn(tf.exp(x))) + 1


def test_an_unknown_op_is_found_from_the_compilers_error(unknown_ops):
    guarded = assert_runs_outside(unsupported, normal(3), op="Dawsn", because="XLA said")
    assert (only_function(guarded).regions, only_function(guarded).ops_outside) == (2, 1)


def test_an_error_that_names_no_op_is_bisected(unknown_ops, monkeypatch):
    monkeypatch.setattr(errors, "named_nodes", lambda message: [])
    guarded = assert_runs_outside(unsupported, normal(3), op="Dawsn")
    assert only_function(guarded).ops_outside == 1


def test_an_unknown_op_in_a_loop(unknown_ops):
    def loop(x):
        for _ in tf.range(3):
            x = unsupported(x)
        return x

    assert_runs_outside(loop, normal(3), normal(3, seed=1), op="Dawsn")


def test_branches_of_different_shapes():
    def choose(x):
        return tf.exp(tf.cond(x[0] > 0, lambda: x * 2, lambda: x[:2] * 3))

    assert "control-flow" in ids(run_both(choose, normal(3), -normal(3)))


@pytest.mark.parametrize("calls_python", [True, False])
def test_a_compile_failure_in_a_late_region_repeats_nothing(unknown_ops, calls_python):
    def train(model):
        fetched = []

        def batches():
            for index in range(4):
                fetched.append(index)
                yield normal(6, 4, seed=index), normal(6, 1, seed=index)

        signature = tf.TensorSpec([None, 4]), tf.TensorSpec([None, 1])
        data = tf.data.Dataset.from_generator(batches, output_signature=signature)
        history = model.fit(data.repeat(), steps_per_epoch=4, verbose=0).history
        calls = [next(layer.calls) for layer in model.layers if isinstance(layer, Callback)]
        assert calls == [4] * calls_python and model.optimizer.iterations.numpy() == 4
        return history, fetched[:4]

    def build():
        # Batch normalization changes variables in the first region.
        early = [keras.layers.BatchNormalization(), *[Callback()] * calls_python]
        return small_model(*early, keras.layers.Lambda(unsupported), optimizer="sgd")

    model = train_both(build, train)
    assert "compile-error" in ids(model) and only_function(model).regions >= 2


def test_an_iterator_in_the_step_loses_no_batch(unknown_ops):
    batches = iter(tf.data.Dataset.range(5).map(lambda n: tf.cast(n, tf.float32) / 4))
    step = guard(lambda: unsupported(next(batches)), mode="xla")
    expected = unsupported(tf.range(5.0) / 4)
    np.testing.assert_allclose([step() for _ in range(5)], expected, rtol=1e-5)
    with pytest.raises(tf.errors.OutOfRangeError):
        step()
