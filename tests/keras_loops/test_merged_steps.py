"""Several steps run in one call, and nothing may be able to tell. No test depends on a clock."""

import concurrent.futures
import itertools
import re
import time
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import Callback, ids, normal, only_function, small_model, train_both

from keras_xla_guard import guard, report
from keras_xla_guard._build import merged
from keras_xla_guard._executors.block import Block
from keras_xla_guard._runtime import merging_work
from keras_xla_guard._schedule import challengers, standing
from keras_xla_guard._schedule.variants import MOST_XLA, PLAIN

pytestmark = pytest.mark.on_the_cpu
X, Y = normal(203, 4), normal(203, 1, seed=1)


@pytest.fixture(autouse=True, params=["in XLA", "plain"])
def groups(request, monkeypatch, clock, every_job_is_long):
    """Makes merging win, and lists how many steps each merged call has made."""
    sizes, run, uses_xla = [], Block.run, request.param == "in XLA"
    blocks = []
    clock[0].update({PLAIN: 1e-3, PLAIN.merged: 5e-4, MOST_XLA: 4e-4, MOST_XLA.merged: 1e-4})

    def counted(block, steps):
        made = run(block, steps)
        if made and steps.were_merged and block.merged in blocks:
            sizes.append(made)
        return made

    def merging(trace, executable, *arguments, merge=merging_work.merge):
        merged = merge(trace, executable, *arguments)
        if (executable is not None) == uses_xla:
            blocks.append(merged)
        return merged

    candidates = challengers.candidates
    wanted = {MOST_XLA, MOST_XLA.merged} if uses_xla else {PLAIN.merged}
    monkeypatch.setattr(
        challengers, "candidates", lambda *given: [v for v in candidates(*given) if v in wanted]
    )
    monkeypatch.setattr(challengers, "_MOST_IN_A_BLOCK", 8)
    monkeypatch.setattr(Block, "run", counted)
    monkeypatch.setattr(merging_work, "merge", merging)
    return sizes


in_xla = pytest.mark.parametrize("groups", ["in XLA"], indirect=True)


def both(build, train, **options):
    return train_both(build, train, mode="auto", **options)


def rows(x=X, y=Y):
    return tf.data.Dataset.from_tensor_slices((x, y)).batch(4)


def fit(model, data, **options):
    return model.fit(data, **{"epochs": 2, "shuffle": False, "verbose": 0, **options}).history


@pytest.mark.parametrize(
    "data, options",
    [
        (rows, {"validation_data": (X, Y), "validation_batch_size": 4}),
        (lambda: rows().filter(lambda *_: True), {"epochs": 3}),
        (rows, {"steps_per_epoch": 19, "epochs": 5}),
        (lambda: rows(X[:200], Y[:200]).repeat(), {"steps_per_epoch": 21, "epochs": 4}),
    ],
)
def test_history_warnings_and_weights_are_those_of_plain(data, options, groups):
    def train(model):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            history = fit(model, data(), **options)
        return history, sum("ran out of data" in str(each.message) for each in caught)

    model = both(lambda: small_model(keras.layers.Dropout(0.2)), train)
    assert max(groups) == 8 and "steps-merged" in ids(model) and model.steps_per_execution == 1


def test_epoch_callbacks_act_on_the_same_model(groups, tmp_path):
    def train(model):
        path, callbacks = str(tmp_path / "best.weights.h5"), keras.callbacks
        listed = [
            callbacks.ReduceLROnPlateau("loss", min_delta=9, patience=1),
            callbacks.ModelCheckpoint(path, "loss", save_best_only=True, save_weights_only=True),
            callbacks.EarlyStopping("loss", min_delta=9, patience=3),
        ]
        history = model.fit(X, Y > 0, 4, epochs=9, verbose=0, callbacks=listed).history
        model.load_weights(path)
        return history

    def build():
        return small_model(optimizer="sgd", metrics=[keras.metrics.AUC(from_logits=True)])

    assert both(build, train).optimizer.iterations.numpy() == 4 * 51 and sum(groups) > 100


@pytest.mark.parametrize(
    "hook, flag", [("on_epoch_begin", "stop_training"), ("on_test_begin", "stop_evaluating")]
)
def test_a_stop_asked_for_ahead_of_an_epoch_leaves_one_step(hook, flag, groups):
    def train(model):
        stopper, epochs = keras.callbacks.Callback(), itertools.count(1)
        setattr(stopper, hook, lambda *_, **__: setattr(model, flag, next(epochs) == 3))
        data = rows(X[:200], Y[:200])
        validation = data if flag == "stop_evaluating" else None
        return fit(model, data, epochs=3, validation_data=validation, callbacks=[stopper])

    model = both(small_model, train)
    assert model.optimizer.iterations.numpy() == (101 if flag == "stop_training" else 150)
    assert sum(groups) > 50


def test_ops_outside_xla_get_each_batch(groups):
    def build():
        word, numbers = keras.Input((1,), dtype="string"), keras.Input((4,))
        embedded = keras.layers.Embedding(16, 3)(keras.layers.Hashing(16)(word))[:, 0]
        output = keras.layers.Dense(1)(keras.ops.concatenate([embedded, numbers], 1))
        model = keras.Model({"word": word, "numbers": numbers}, output)
        model.compile("sgd", "mse", jit_compile=False)
        return model

    data = rows({"word": tf.strings.as_string(Y, 1), "numbers": X})
    both(build, lambda model: (fit(model, data), model.predict(data, verbose=0)))
    assert sum(groups) > 50


def test_logs_of_any_type_and_shape_come_out_of_a_block(groups):
    class Counting(keras.Sequential):
        def train_step(self, data):
            super().train_step(data)
            signs = tf.cast(data[0] > 0, tf.int32)
            return {"positive": tf.reduce_sum(signs, 0), "largest": tf.reduce_max(data[0])}

    def build():
        model = Counting([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse", jit_compile=False)
        return model

    both(build, lambda model: fit(model, rows(X[:200], Y[:200])))
    assert groups


def test_predictions_come_in_order(groups):
    def predict(model):
        return [model.predict(x, 4, verbose=0, steps=n) for x, n in ((X, None), (-X, 29))]

    both(small_model, predict)
    assert sum(groups) > 30


def test_threads_get_their_own_predictions(groups):
    def predict(model):
        model.predict(X, 4, verbose=0)
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            jobs = [(X, 4), (-X, 4), (2 * X, 3)] * 3
            return list(pool.map(lambda job: model.predict(*job, verbose=0), jobs))

    both(small_model, predict)
    assert groups


def test_seeded_draws_go_on_in_their_stream(groups):
    def build():
        return small_model(keras.layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x))))

    both(build, lambda model: (fit(model, rows()), model.predict(X, 4, verbose=0)))
    assert groups


@pytest.mark.parametrize("bad_step", [40, 43, 47])
@pytest.mark.parametrize("place", ["step", "data"])
def test_an_error_comes_after_the_same_steps(place, bad_step, groups):
    def checked(x):
        with tf.control_dependencies([tf.debugging.assert_less(x, 50.0, "too large")]):
            return tf.identity(x)

    def build():
        layers = [keras.layers.Lambda(checked)] * (place == "step")
        model = keras.Sequential([keras.Input((4,)), *layers, small_model()])
        model.compile("sgd", "mse", jit_compile=False)
        return model

    def train(model):
        x = X.copy()
        x[4 * bad_step] = 99
        data = rows(x).map(lambda x, y: (checked(x), y)) if place == "data" else rows(x)
        fit(model, rows(), epochs=1)
        for call in (model.fit, model.predict):
            with pytest.raises(tf.errors.InvalidArgumentError, match="too large"):
                call(data, verbose=0)
        # In plain, whether the failing step is counted depends on the order of its ops.
        assert model.optimizer.iterations.numpy() - 51 - bad_step in (0, 1)
        for variable in (model.optimizer.iterations, *model.metrics_variables):
            variable.assign(0)

    both(build, train)
    assert sum(groups) > 30


@pytest.mark.parametrize("bad_step", [43, 47])
@pytest.mark.parametrize("watcher", ["TensorBoard", "ProgbarLogger"])
def test_hooks_get_the_logs_of_every_step_ahead_of_an_error(
    watcher, bad_step, groups, tmp_path, monkeypatch
):
    def checked(x):
        with tf.control_dependencies([tf.debugging.assert_less(x, 50.0, "too large")]):
            return tf.identity(x)

    def build():
        layers = keras.layers
        model = keras.Sequential([keras.Input((4,)), layers.Lambda(checked), layers.Dense(1)])
        model.compile("sgd", "mse", jit_compile=False)
        return model

    def train(model):
        x = X.copy()
        x[4 * bad_step] = 99
        fit(model, rows(), epochs=1)
        for _ in range(2):
            seen.clear()
            board = [keras.callbacks.TensorBoard(tmp_path, write_graph=False, update_freq=1)]
            options = {"callbacks": board} if watcher == "TensorBoard" else {"verbose": 1}
            with pytest.raises(tf.errors.InvalidArgumentError, match="too large"):
                fit(model, rows(x), **options)
            assert len(seen) == bad_step
        for variable in (model.optimizer.iterations, *model.metrics_variables):
            variable.assign(0)
        return list(seen)

    def scalar(name, value, *_, **__):
        if name == "batch_loss":
            seen.append(float(value))

    seen = []
    monkeypatch.setattr(keras.callbacks.TensorBoard(tmp_path).summary, "scalar", scalar)
    monkeypatch.setattr(
        keras.utils.Progbar, "update", lambda _, n, logs, **__: seen.append(dict(logs)["loss"])
    )
    both(build, train)
    assert sum(groups) > 60


def test_a_batch_that_makes_nan_in_plain_too_runs_once(groups):
    x = X.copy()
    x[170] = np.nan
    model = both(small_model, lambda model: (fit(model, rows()), fit(model, rows(x), epochs=1)))
    assert groups and model.optimizer.iterations.numpy() == 153


def test_the_progress_bar_shows_each_count_with_its_own_logs(groups, capsys, monkeypatch):
    shown, update = [], keras.utils.Progbar.update

    def note(self, current, values=None, finalize=None):
        shown[-1].setdefault(current, []).append(dict(values).get("loss"))
        update(self, current, values, finalize)

    def train(model):
        fit(model, rows())
        shown.append({})
        fit(model, rows(), epochs=1, verbose=1)
        return len(re.findall("51/51", capsys.readouterr().out)) > 0

    monkeypatch.setattr(keras.utils.Progbar, "update", note)
    both(small_model, train)
    plain, guarded = shown
    assert groups and list(guarded) == list(plain)
    for count, losses in guarded.items():
        np.testing.assert_allclose(losses[0], plain[count][0], rtol=1e-4)


@in_xla
def test_a_batch_hook_sees_the_model_of_each_batch(groups):
    def train(model):
        fit(model, rows())
        seen, merged_before = [], len(groups)
        hook = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: seen.append((logs, model.get_weights()))
        )
        fit(model, rows(), epochs=1, callbacks=[hook])
        assert len(groups) == merged_before
        return seen

    both(small_model, train)
    assert groups


@in_xla
@pytest.mark.parametrize("watcher", ["generator", "variable", "wrapper", "callback in the step"])
def test_steps_stay_single_where_something_else_could_tell(watcher, groups):
    def train(model):
        data, steps = rows(), model.optimizer.iterations
        if watcher == "generator":
            spec = data.element_spec
            data = tf.data.Dataset.from_generator(rows().as_numpy_iterator, output_signature=spec)
        elif watcher == "variable":
            data = data.map(lambda x, y: (x + 0 * tf.cast(steps, tf.float32), y))
        elif watcher == "wrapper":
            model.make_train_function()
            inner = model.train_function
            model.train_function = lambda iterator: inner(iterator)
        return fit(model, data)

    both(lambda: small_model(*[Callback()] * (watcher == "callback in the step")), train)
    assert not groups


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
@pytest.mark.parametrize("source", ["generator", "class", "tf.data"])
def test_no_step_waits_for_a_later_batch_from_python(package, source, groups):
    api = pytest.importorskip(package)
    model = api.Sequential([api.Input((4,)), api.layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=False)
    fit(guard(model, verbose=0), rows(X[:200], Y[:200]))
    assert groups
    groups.clear()

    def batch(index):
        """Keras looks at the first few ahead of training."""
        deadline = time.monotonic() + 20
        while index > 3 and model.optimizer.iterations.numpy() < 100 + index:
            assert time.monotonic() < deadline, "The step before this batch has not been made."
            time.sleep(0.001)
        return X[:4], Y[:4]

    class Rollouts(getattr(api.utils, "PyDataset", api.utils.Sequence)):
        def __len__(self):
            return 30

        def __getitem__(self, index):
            return batch(index)

    def rollouts():
        yield from map(batch, range(30))

    data = {
        "generator": rollouts,
        "class": Rollouts,
        "tf.data": lambda: tf.data.Dataset.from_generator(
            rollouts, output_signature=rows().element_spec
        ),
    }
    fit(model, data[source](), epochs=1, steps_per_epoch=30)
    assert model.optimizer.iterations.numpy() == 130 and not groups


@in_xla
def test_the_users_own_steps_per_execution_is_kept(groups):
    model = both(lambda: small_model(steps_per_execution=3), lambda model: fit(model, rows()))
    assert not groups and model.steps_per_execution == 3


@in_xla
def test_no_clock_decides_under_op_determinism(groups, determinism):
    both(small_model, lambda model: fit(model, rows()))
    assert not groups


@in_xla
@pytest.mark.parametrize("fault", ["every turn", "later turns"])
def test_a_loop_that_computes_something_else_is_not_used(fault, groups, monkeypatch):
    build = merged.in_a_loop

    def spoilt(*arguments):
        steps = build(*arguments)

        def run(block, captures, results):
            spoil = (lambda x: 2 * x) if fault == "every turn" else (lambda x: 0 * x + x[0])
            steps.run(block._replace(tensors=[*map(spoil, block.tensors)]), captures, results)

        return steps._replace(run=run)

    monkeypatch.setattr(merged, "in_a_loop", spoilt)
    both(small_model, lambda model: fit(model, rows()))
    assert not groups


@in_xla
def test_a_fault_in_building_a_loop_leaves_single_steps_in_xla(groups, monkeypatch):
    monkeypatch.setattr(merged, "in_a_loop", lambda *arguments: 1 / 0)
    model = guard(small_model(), verbose=0)
    fit(model, rows())
    assert "guard-fault" in ids(model) and only_function(model).regions == 1


@pytest.mark.parametrize("bad_step", [40, 47])
def test_terminate_on_nan_stops_at_plains_step(bad_step, groups):
    x = X.copy()
    x[4 * bad_step] = np.nan

    def train(model):
        fit(model, rows())
        groups.clear()
        return fit(model, rows(x), callbacks=[keras.callbacks.TerminateOnNaN()])

    assert both(small_model, train).optimizer.iterations.numpy() == 103 + bad_step and groups


@in_xla
def test_the_report_names_what_keeps_steps_single(groups, monkeypatch):
    class Spy(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            pass

    monkeypatch.setattr(standing, "_LEAST_LOSS_SECONDS", 0)
    model = both(small_model, lambda model: fit(model, rows(), callbacks=[Spy()]))
    (detail,) = (each.detail for each in report(model).findings if each.id == "steps-single")
    assert "callback Spy" in detail and "0% of each step" in detail
