"""Keras's own callbacks and training features give the plain run's results."""

import pathlib
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import RETREATS, assert_close, ids, normal, small_model, train_both

from keras_xla_guard import XlaGuard, report

X, Y = normal(24, 4), normal(24, 1, seed=1)


def fit(model, *callbacks, epochs=2, y=Y, **arguments):
    arguments = {"batch_size": 8, "shuffle": False, "verbose": 0, **arguments}
    return model.fit(X, y, epochs=epochs, callbacks=list(callbacks), **arguments).history


def assert_ran_in_xla(model):
    """Equal results prove nothing if the guard fell back to the plain graph."""
    functions = report(model).functions
    assert functions and all(f.regions and f.verified for f in functions), report(model)
    assert not ids(model) & RETREATS, report(model)


def values(variables):
    return [variable.numpy() for variable in variables]


@pytest.fixture
def new_folder(tmp_path):
    """The plain and the guarded run must not see each other's files."""
    return lambda: pathlib.Path(tempfile.mkdtemp(dir=tmp_path))


@pytest.mark.parametrize("suffix", [".keras", ".weights.h5"])
def test_model_checkpoint_in_the_middle_of_an_epoch(suffix, new_folder):
    weights_only = suffix != ".keras"

    def train(model):
        path = str(new_folder() / f"model{suffix}")
        # Step 4 of 6 is saved, so the file differs from the final model.
        fit(
            model,
            keras.callbacks.ModelCheckpoint(path, save_weights_only=weights_only, save_freq=4),
        )
        if weights_only:
            saved = small_model()
            saved.optimizer.build(saved.trainable_variables)
            saved.load_weights(path)
        else:
            saved = keras.models.load_model(path)
        assert saved.optimizer.iterations.numpy() == 4
        return values(saved.weights + saved.optimizer.variables)

    assert_ran_in_xla(train_both(small_model, train))


def test_backup_and_restore_resumes_an_interrupted_fit(new_folder):
    def interrupt(batch, logs):
        if next(steps) == 4:
            raise KeyboardInterrupt

    def train(*guards):
        folder = str(new_folder())
        interrupter = keras.callbacks.LambdaCallback(on_train_batch_end=interrupt)
        with pytest.raises(KeyboardInterrupt):
            fit(small_model(), keras.callbacks.BackupAndRestore(folder), interrupter, *guards)
        # As after a restart: other weights, and nothing compiled.
        model = small_model()
        history = fit(model, keras.callbacks.BackupAndRestore(folder), *guards, epochs=3)
        assert len(history["loss"]) == 2
        return history, values(model.weights + model.optimizer.variables)

    guard, outcomes = XlaGuard(mode="xla", verbose=0), []
    for guards in ([], [guard]):
        keras.utils.set_random_seed(0)
        steps = iter(range(6))
        outcomes.append(train(*guards))
    assert_close(outcomes[1], outcomes[0], rtol=2e-4, atol=1e-5)
    assert_ran_in_xla(guard)


def test_early_stopping_restores_the_best_weights():
    def train(model):
        # Training towards 5 makes the loss against -5 worse in each epoch.
        validation = (X, Y - 5)
        stopper = keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True)
        history = fit(model, stopper, epochs=9, y=Y + 5, validation_data=validation)
        assert len(history["loss"]) == 3
        loss, _ = model.evaluate(*validation, batch_size=8, verbose=0)
        assert loss == pytest.approx(history["val_loss"][0])
        return history

    assert_ran_in_xla(train_both(small_model, train))


def test_reduce_lr_on_plateau_reaches_the_compiled_step():
    def train(model):
        reducer = keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1, min_delta=100)
        history = fit(model, reducer, epochs=4)
        assert model.optimizer.learning_rate.numpy() == pytest.approx(0.1 / 8)
        return history

    model = train_both(lambda: small_model(optimizer=keras.optimizers.SGD(0.1)), train)
    assert_ran_in_xla(model)


class Summarised(keras.layers.Layer):
    def call(self, x):
        tf.summary.scalar("mean", tf.reduce_mean(x))
        return x


def scalars_in(folder):
    """Each logged scalar's steps and values, by run and tag."""
    found = {}
    for path in sorted(folder.glob("*/events.*")):
        for record in tf.data.TFRecordDataset(str(path)):
            event = tf.compat.v1.Event.FromString(record.numpy())
            for value in event.summary.value:
                if value.metadata.plugin_data.plugin_name == "scalars":
                    point = (event.step, tf.make_ndarray(value.tensor))
                    # Keras numbers the layers' names, so they differ between the two runs.
                    tag = value.tag.rpartition("/")[2]
                    found.setdefault((path.parent.name, tag), []).append(point)
    return found


@pytest.mark.parametrize("update_freq", ["epoch", "batch"])
def test_tensorboard_logs_the_same_scalars(update_freq, new_folder):
    pytest.importorskip("tensorboard")
    tags = []

    def train(model):
        folder = new_folder()
        board = keras.callbacks.TensorBoard(str(folder), histogram_freq=1, update_freq=update_freq)
        fit(model, board, validation_data=(X, Y))
        scalars = scalars_in(folder)
        tags.append(set(scalars))
        return scalars

    model = train_both(lambda: small_model(Summarised()), train)
    assert tags[0] == tags[1] and ("train", "epoch_loss") in tags[1]
    if update_freq == "batch":
        assert {("train", "batch_loss"), ("train", "mean")} <= tags[1]
    assert_ran_in_xla(model)


def test_freezing_layers_and_compiling_again():
    def train(model):
        histories = []
        for trainable in (True, False, True):
            for layer in model.layers[:2]:
                layer.trainable = trainable
            model.compile("sgd", "mse", jit_compile=False)
            weights = model.layers[0].weights + model.layers[1].weights
            before = values(weights)
            histories.append(fit(model, epochs=1))
            assert all(map(np.array_equal, before, values(weights))) != trainable
        return histories

    assert_ran_in_xla(train_both(lambda: small_model(keras.layers.BatchNormalization()), train))


@pytest.mark.parametrize(("policy", "tolerance"), [("float32", 2e-4), ("mixed_float16", 1e-2)])
def test_loss_scaling_grows_and_skips_an_overflow(policy, tolerance):
    keras.mixed_precision.set_global_policy(policy)

    def build():
        optimizer = keras.optimizers.LossScaleOptimizer(
            keras.optimizers.SGD(0.1), initial_scale=8.0, dynamic_growth_steps=2
        )
        return small_model(optimizer=optimizer)

    def train(model):
        history = fit(model)
        scale, before = model.optimizer.dynamic_scale.numpy(), values(model.weights)
        assert scale > 8
        fit(model, epochs=1, y=np.full_like(Y, np.inf))
        assert model.optimizer.dynamic_scale.numpy() == scale / 8
        assert all(map(np.array_equal, before, values(model.weights)))
        return history, fit(model, epochs=1)

    assert_ran_in_xla(train_both(build, train, rtol=tolerance, atol=tolerance / 10))


def test_gradient_accumulation():
    def build():
        # Six steps, so that an update spans two epochs and two gradients are left waiting.
        return small_model(optimizer=keras.optimizers.Adam(0.1, gradient_accumulation_steps=4))

    assert_ran_in_xla(train_both(build, fit))


def test_predict_from_several_threads_from_a_cold_start():
    batches = [normal(rows, 4, seed=seed) for seed, rows in enumerate((1, 3, 3, 8))]

    def predict(model):
        barrier = threading.Barrier(len(batches), timeout=60)

        def work(x):
            barrier.wait()
            return [model.predict(x, verbose=0) for _ in range(3)]

        with ThreadPoolExecutor(len(batches)) as pool:
            return list(pool.map(work, batches))

    model = train_both(lambda: small_model(jit_compile=True), predict)
    assert model.jit_compile is True
    assert_ran_in_xla(model)
