"""`model(x)` on a guarded model gives all that the eager call gives."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import assert_close, ids, normal, only_function

from keras_xla_guard import guard, report, unguard

X = normal(6, 4)
SCALE, LOG = 2.0, []


def stack(*middle):
    return keras.Sequential([keras.Input((4,)), layers.Dense(8, "tanh"), *middle, layers.Dense(3)])


def both(build, use, mode="xla"):
    """Uses a model twice from one seed, eager and guarded. Returns the guarded one."""
    outcomes = []
    for is_guarded in (False, True):
        keras.utils.set_random_seed(0)
        model = build()
        if is_guarded:
            guard(model, mode=mode, verbose=0)
        outcomes.append([use(model), [each.numpy() for each in model.variables]])
    assert_close(outcomes[1], outcomes[0], rtol=1e-4, atol=1e-4)
    assert "guard-fault" not in ids(model), report(model)
    return model


def repeated(model, **arguments):
    return [model(X + step, **arguments) for step in range(5)]


def assert_taken_over(model):
    assert "call-eager" not in ids(model) and only_function(model).verified, report(model)


def why_eager(model):
    return " ".join(each.detail for each in report(model).findings if each.id == "call-eager")


@pytest.mark.core
def test_seeds_and_statistics_go_on_as_in_eager_calls():
    def use(model):
        return [repeated(model, training=each) for each in (True, False, True)]

    middle = layers.BatchNormalization, lambda: layers.Dropout(0.5)
    assert_taken_over(both(lambda: stack(*(each() for each in middle)), use))


@pytest.mark.core
def test_losses_logits_and_gradients_under_a_tape():
    def use(model):
        results = []
        for step in range(5):
            with tf.GradientTape() as tape:
                outputs = model(X * 30 + step, training=True)
                loss = keras.losses.categorical_crossentropy(np.eye(6, 3), outputs)
            results.append([loss, tape.gradient(loss, model.trainable_weights)])
        return results

    def build():
        return keras.Sequential([keras.Input((4,)), layers.Dense(3, "softmax")])

    model = both(build, use)
    assert "call-eager" not in ids(model) and all(f.regions for f in report(model).functions)


def test_each_call_leaves_its_own_losses():
    def use(model):
        return [(model(X + step), list(model.losses)) for step in range(5)]

    assert_taken_over(both(lambda: stack(layers.ActivityRegularization(0.1)), use))


def test_the_gradients_behind_an_unused_output_stay_none():
    def build():
        given = keras.Input((4,))
        return keras.Model(given, [layers.Dense(2)(given), layers.Dense(1)(given)])

    def use(model):
        for _ in range(4):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(model(X)[0])
            assert [each is None for each in tape.gradient(loss, model.weights)] == [0, 0, 1, 1]
        return loss

    assert "tape" in why_eager(both(build, use))


def test_masks_come_back_and_lengths_share_one_trace():
    def build():
        middle = layers.Embedding(9, 4, mask_zero=True), layers.Dense(2, "tanh")
        return keras.Sequential([keras.Input((None,), dtype="int32"), *middle])

    def use(model):
        outputs = [model(np.arange(2 * size).reshape(2, size) % 9) for size in range(3, 12)]
        return [(each, each._keras_mask) for each in outputs]

    model = both(build, use)
    assert_taken_over(model)
    assert "lengths-padded" in ids(model)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.layers[2], "rate", 0.1),
        lambda model: setattr(model.layers[1], "trainable", False),
        lambda model: setattr(model.layers[0], "activation", keras.activations.relu),
        lambda model: model.set_weights([each * 2 for each in model.get_weights()]),
        lambda model: model.add(layers.Dense(2)),
    ],
)
def test_a_later_change_takes_effect_at_once(change):
    def use(model):
        before = repeated(model, training=True)
        change(model)
        return before, repeated(model, training=True)

    assert_taken_over(both(lambda: stack(layers.BatchNormalization(), layers.Dropout(0.5)), use))


class Policy(keras.Model):
    def __init__(self):
        super().__init__()
        self.blocks, self.temperature = [layers.Dense(4, "tanh") for _ in range(2)], 1.0

    def scaled(self, x):
        return x * SCALE / self.temperature

    def call(self, x):
        for block in self.blocks:
            x = x + block(x)
        return {"logits": self.scaled(x), "count": 2}


@pytest.mark.core
def test_a_subclass_is_taken_over_and_its_attributes_and_globals_are_watched(monkeypatch):
    def use(model):
        monkeypatch.setitem(globals(), "SCALE", 2.0)
        results = [repeated(model)]
        model.temperature = 0.5
        results.append(repeated(model))
        monkeypatch.setitem(globals(), "SCALE", 3.0)
        return results, [repeated(model) for _ in range(2)]

    model = both(Policy, use)
    assert_taken_over(model)
    assert type(model) is Policy and type(model(X)["count"]) is int
    assert "call" not in vars(unguard(model))


def test_a_new_seed_restarts_the_noise():
    def use(model):
        results = [repeated(model)]
        for _ in range(2):
            keras.utils.set_random_seed(1)
            results.append(repeated(model))
        return results

    both(lambda: stack(layers.Lambda(lambda x: x + keras.random.normal([8]), (8,))), use)


def test_a_call_that_is_replaced_later_takes_effect_at_once():
    def use(model):
        before, layer = repeated(model), model.layers[0]
        layer.call = lambda x, call=layer.call: call(x) * 0
        return before, repeated(model)

    assert "replaced" in why_eager(both(stack, use))


def test_second_gradients_that_are_none_stay_so():
    def use(model):
        x, results = tf.constant(X), []
        for is_nested in [False] * 4 + [True] * 4:
            with tf.GradientTape() as outer:
                with tf.GradientTape() if is_nested else contextlib.nullcontext(outer) as inner:
                    inner.watch(x)
                    loss = model(x)
                loss = inner.gradient(loss, x) ** 2 if is_nested else loss
            results.append([each is None for each in outer.gradient(loss, model.weights)])
        assert results[-1][-1] and not results[0][-1]
        return results

    both(stack, use)


class Counter(layers.Layer):
    count = 0

    def call(self, x):
        self.count += 1
        return x * self.count


class Recorder(layers.Layer):
    def call(self, x):
        LOG.append(x)
        return x * len(LOG)


class Branching(layers.Layer):
    def call(self, x):
        return x if tf.reduce_sum(x) > 0 else -x

    def compute_output_shape(self, shape):
        return shape


@pytest.mark.parametrize(
    "layer",
    [
        Counter,
        Recorder,
        Branching,
        lambda name: layers.Lambda(lambda x: x + np.random.rand(), name=name),
        lambda name: layers.Lambda(lambda x: x + tf.random.normal([8]), name=name),
    ],
)
def test_a_layer_with_python_state_stays_eager_and_is_named(layer):
    def use(model):
        LOG.clear()
        return repeated(model)

    model = both(lambda: stack(layer(name="odd_one")), use)
    assert "odd_one" in why_eager(model) and "@guard" in str(report(model))


def test_errors_are_those_of_the_eager_call():
    def use(model):
        results, messages = [model(np.array([[1, 2]])) for _ in range(4)], []
        for bad in (np.array([[1, 9]]), np.array([[1, 2, 3]])):
            with pytest.raises((tf.errors.InvalidArgumentError, ValueError)) as caught:
                model(bad)
            messages.append([caught.type is ValueError, "Graph execution" in str(caught.value)])
        return results, messages

    def build():
        middle = layers.Embedding(4, 2), layers.Flatten(), layers.Dense(1)
        return keras.Sequential([keras.Input((2,), dtype="int64"), *middle])

    both(build, use)


@pytest.mark.core
def test_it_still_saves_trains_and_serves_as_a_layer(tmp_path):
    def use(model):
        results = repeated(model)
        model.compile("sgd", "mse", jit_compile=False)
        model.fit(X, normal(6, 3), verbose=0)
        model.save(tmp_path / "model.keras")
        outer = keras.Sequential([keras.Input((4,)), model, layers.Dense(1)])
        return results, model(X), keras.saving.load_model(tmp_path / "model.keras")(X), outer(X)

    both(stack, use)


def test_the_default_mode_waits_until_calls_have_paid_for_a_trace():
    model = both(stack, repeated, mode="auto")
    assert not report(model).functions
    for _ in range(3000):
        model(X)
    assert [each.name for each in report(model).functions] == ["call"]
