"""`mode="auto"`. The clock is replaced, so that no test depends on the machine's speed."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    assert_close,
    forget_this_process,
    ids,
    normal,
    only_function,
    small_model,
    train_both,
)

from keras_xla_guard import guard
from keras_xla_guard._compat import tf_internals
from keras_xla_guard._diagnose import kernels
from keras_xla_guard._partition import parts
from keras_xla_guard._runtime import room
from keras_xla_guard._schedule.variants import MOST_XLA as ALL
from keras_xla_guard._schedule.variants import PLAIN, Family, Variant

X, Y = normal(8, 4), normal(8, 1)
NO_PRODUCTS = Variant(frozenset({Family.PRODUCTS}))


@pytest.fixture(autouse=True)
def _without_onednn(request, monkeypatch):
    # Where oneDNN is only said to be off, its allocator's peak would pass for that of a pool.
    monkeypatch.setattr(room, "peak_in_a_pool", lambda device: 0)
    if "clock" in request.fixturenames:
        monkeypatch.setattr(tf_internals, "uses_onednn", lambda: False)


def loop(wrap, steps=70):
    tf.random.set_seed(0)
    weights = tf.Variable(normal(4, 4))

    def step(x):
        hidden = tf.tanh(tf.sin(x + tf.random.uniform([4])) ** 2 @ weights)
        weights.assign(tf.sin(weights) * 0.9 + tf.reduce_mean(tf.cos(hidden) ** 2, 0) / 9)
        return tf.reduce_sum(hidden)

    wrapped = wrap(step)
    return wrapped, [wrapped(X) for _ in range(steps)]


@pytest.mark.core
@pytest.mark.parametrize(
    "times, winner",
    [
        ((4, 3.2, 3.5), "XLA"),
        ((4, 3.2, 1), "XLA without matrix products"),
        ((2, 3, 4), "the plain graph"),
    ],
)
@pytest.mark.on_the_cpu
def test_the_fastest_plan_wins_and_no_step_is_lost(times, winner, clock, caplog):
    clock[0].update(zip((PLAIN, ALL, NO_PRODUCTS), times, strict=True))
    step, results = loop(guard)
    assert_close(results, loop(tf.function)[1], atol=1e-4)
    timings = only_function(step).timings
    assert [timing.plan for timing in timings if timing.chosen] == [winner]
    assert [timing.seconds_per_step for timing in timings] == pytest.approx(times)
    assert bool(only_function(step).regions) == (winner != "the plain graph")
    assert caplog.text.count(f"Chose {winner}:") == 1 and len(clock[1]) < 60
    assert ("on that plan win back" in caplog.text) == (winner != "the plain graph")


def test_a_plan_that_is_far_ahead_ends_the_search(clock):
    clock[0].update({PLAIN: 4, ALL: 2})
    step, _ = loop(guard)
    assert [timing.plan for timing in only_function(step).timings] == ["the plain graph", "XLA"]


@pytest.mark.core
@pytest.mark.on_the_cpu
def test_a_large_step_is_cut_into_parts_that_train_alike(monkeypatch, determinism):
    monkeypatch.setattr(parts, "_PART_BYTES", 1000)
    monkeypatch.setattr(tf_internals, "uses_onednn", lambda: False)
    layers = keras.layers
    model = train_both(
        lambda: small_model(layers.Dropout(0.2), layers.Dense(16, "tanh"), layers.Dense(8)),
        lambda model: [model.train_on_batch(X, Y) for _ in range(3)],
        mode="auto",
    )
    described = only_function(model)
    assert described.regions > 1 and described.verified and "in parts" in str(described.findings)


def test_a_large_step_without_a_gradient_stays_whole(monkeypatch, determinism):
    monkeypatch.setattr(parts, "_PART_BYTES", 200)
    monkeypatch.setattr(tf_internals, "uses_onednn", lambda: False)
    model = small_model(keras.layers.Dense(16, "tanh"), keras.layers.Dense(8))
    predict = guard(tf.function(lambda x: model(x), jit_compile=True))
    assert_close(predict(tf.constant(X)), model(X))
    assert (only_function(predict).regions, only_function(predict).ops_outside) == (1, 0)


def test_filter_gradients_leave_xla_for_one_more_region(determinism):
    def build():
        stack = [keras.layers.Conv2D(2, 3, activation="tanh") for _ in range(3)]
        model = keras.Sequential([keras.Input((7, 7, 1)), *stack, keras.layers.Flatten()])
        model.compile("adam", "mse", jit_compile=False)
        return model

    x, y = normal(4, 7, 7, 1), normal(4, 2)
    model = train_both(build, lambda m: [m.train_on_batch(x, y) for _ in range(3)], mode="auto")
    assert only_function(model).regions == 2


def test_a_job_that_ends_during_a_race_says_so(clock):
    clock[0].update({PLAIN: 1, ALL: 0.8})
    step, _ = loop(guard, steps=1)
    while ALL not in clock[1]:
        step(X)
    assert "still-timing" in ids(step) and "plan-chosen" not in ids(step)


def test_a_job_that_grows_long_is_compiled_after_few_timed_steps(clock):
    clock[0].update({PLAIN: 4e-3, PLAIN.merged: 4e-3, ALL: 2e-3, ALL.merged: 1.5e-3})
    model = guard(small_model())
    for _ in range(2):
        model.fit(X, Y, batch_size=1, epochs=6, verbose=0)
    assert ids(model) == {"too-short"} and len(clock[1]) < 25
    assert "and a step takes 4 ms." in only_function(model).findings[0].detail
    model.fit(X, Y, batch_size=1, epochs=600, verbose=0)
    assert ids(model) - {"steps-merged"} == {"plan-chosen"} and only_function(model).regions == 1


@pytest.mark.core
def test_one_short_predict_compiles_nothing(caplog):
    model = guard(small_model())
    assert_close(model.predict(X, verbose=0), model(X))
    assert ids(model) == {"too-short"} and "compiling" not in caplog.text


def test_a_long_fit_is_timed_and_matches_plain(clock):
    clock[0].update({PLAIN: 4, ALL: 1, NO_PRODUCTS: 2})
    model = train_both(
        lambda: small_model(keras.layers.Dropout(0.2), optimizer="sgd"),
        lambda model: model.fit(X, Y, batch_size=2, epochs=15, verbose=0, shuffle=False),
        mode="auto",
    )
    assert "plan-chosen" in ids(model) and only_function(model).regions == 1


def test_under_determinism_no_clock_decides(clock, determinism):
    step, _ = loop(guard, steps=2)
    assert not clock[1] and "fixed rule" in only_function(step).findings[0].detail
    assert only_function(step).regions == 1


@pytest.mark.parametrize(
    "epochs, asks_for_xla, regions", [(2, False, 0), (2, True, 1), (70, False, 1)]
)
def test_under_determinism_a_job_that_is_known_to_be_short_is_not_compiled(
    epochs, asks_for_xla, regions, determinism
):
    model = guard(small_model(jit_compile=asks_for_xla), verbose=0)
    model.fit(X, Y, batch_size=1, epochs=epochs, shuffle=False, verbose=0)
    assert min(only_function(model).regions, 1) == regions


def test_the_same_architecture_is_timed_once(clock):
    clock[0].update({PLAIN: 4, ALL: 3.2, NO_PRODUCTS: 1})
    loop(guard)
    clock[1].clear()
    step, _ = loop(guard)
    assert set(clock[1]) == {NO_PRODUCTS} and len(clock[1]) < 20
    assert any("as timed before" in finding.detail for finding in only_function(step).findings)
    assert any(
        "MatMul" in stage.op_types for stage in only_function(step).stages if not stage.in_xla
    )


@pytest.mark.core
@pytest.mark.on_the_cpu
def test_a_cached_plan_is_pinned_from_the_first_step(clock, tmp_path):
    clock[0].update({PLAIN: 4, ALL: 1, NO_PRODUCTS: 2})
    loop(guard(cache_dir=tmp_path))
    (entry,) = tmp_path.iterdir()
    assert json.loads(entry.read_text())["version"] == 3
    forget_this_process()
    clock[1].clear()
    step, _ = loop(guard(cache_dir=tmp_path), steps=1)
    assert clock[1] == [ALL] and only_function(step).regions == 1 and only_function(step).verified


def test_a_cached_failure_is_not_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setattr(kernels, "has_xla_kernel", lambda node, device: True)

    def run():
        guarded = guard(lambda x: tf.math.special.dawsn(tf.exp(x)), mode="xla", cache_dir=tmp_path)
        guarded(X)
        return ids(guarded)

    assert run() == {"compile-error"}
    forget_this_process()
    monkeypatch.delattr("keras_xla_guard._trial.compile_errors.explain")
    assert run() == {"compile-error"}


@pytest.mark.parametrize(
    "content", ["", "[]", '{"version": 99}', '{"version": 3, "times": [7], "failed": []}', None]
)
def test_an_unusable_cache_costs_a_warning(content, tmp_path, caplog):
    def run(folder):
        guarded = guard(tf.exp, mode="xla", cache_dir=folder)
        assert_close(guarded(X), np.exp(X))
        assert only_function(guarded).regions == 1
        return ids(guarded)

    assert not run(tmp_path)
    (entry,) = tmp_path.iterdir()
    if content is not None:
        entry.write_text(content)
    # A file in place of the folder cannot be written, whoever runs the tests.
    assert run(entry if content is None else tmp_path) == {"cache-unusable"}
    assert caplog.text.count("[cache-unusable]") == 1
    assert not run(tmp_path)


def test_a_long_job_takes_up_the_search_of_a_short_one(clock, tmp_path):
    clock[0].update({PLAIN: 0.3, ALL: 0.285, NO_PRODUCTS: 0.01})
    short, _ = loop(guard(cache_dir=tmp_path), steps=1)
    for _ in range(200):
        if not only_function(short).timings:
            short(X)
    assert [timing.plan for timing in only_function(short).timings] == ["the plain graph", "XLA"]
    forget_this_process()
    clock[0].update({PLAIN: 4, ALL: 3.8, NO_PRODUCTS: 1})
    clock[1].clear()
    long, _ = loop(guard(cache_dir=tmp_path))
    assert [each.plan for each in only_function(long).timings if each.chosen] == [NO_PRODUCTS.name]
    assert PLAIN not in clock[1]


def test_a_folder_from_release_0_2_opens_without_a_warning(tmp_path):
    old = {"version": 1, "plans": [{"outside": None, "share": 1.0}], "failed": []}
    (tmp_path / f"{'0' * 32}.json").write_text(json.dumps(old))
    guarded = guard(tf.exp, mode="xla", cache_dir=tmp_path)
    assert_close(guarded(X), np.exp(X))
    assert not ids(guarded) and len(list(tmp_path.iterdir())) == 2
