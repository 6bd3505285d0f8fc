"""The entry points for Keras models, and every way of calling one."""

import copy
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import Callback, assert_close, ids, normal, small_model, train_both

from keras_xla_guard import XlaGuard, XlaGuardedModel, guard, report, unguard

X, Y = normal(20, 4), normal(20, 1, seed=1)
FIT = dict(epochs=2, verbose=0, shuffle=False)


def regions(model):
    return {function.name: function.regions for function in report(model).functions}


@pytest.mark.core
def test_fit_evaluate_and_predict_with_a_short_last_batch():
    def train(model):
        history = model.fit(X, Y, batch_size=8, validation_data=(X[:6], Y[:6]), **FIT).history
        return history, model.evaluate(X, Y, verbose=0), model.predict(X, batch_size=8, verbose=0)

    model = train_both(lambda: small_model(layers.Dropout(0.3)), train)
    assert regions(model) == {"train": 1, "test": 1, "predict": 1}
    assert all(function.ops_outside == 0 for function in report(model).functions)


@pytest.mark.core
def test_the_on_batch_methods():
    def train(model):
        losses = [model.train_on_batch(X, Y) for _ in range(2)]
        return losses, model.test_on_batch(X, Y), model.predict_on_batch(X)

    assert all(regions(train_both(small_model, train)).values())


@pytest.mark.core
def test_steps_per_execution():
    model = train_both(
        lambda: small_model(Callback(), steps_per_execution=2),
        lambda model: (model.fit(X, Y, batch_size=5, **FIT).history, model.predict(X, 5, 0)),
    )
    assert regions(model)["train"] >= 2


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return X[index::2], Y[index::2]


INPUTS = {
    "dataset": lambda: dict(x=tf.data.Dataset.from_tensor_slices((X, Y)).batch(10)),
    "generator": lambda: dict(x=((X, Y) for _ in range(9)), steps_per_epoch=2),
    "py dataset": lambda: dict(x=Batches()),
    "weighted tensors": lambda: dict(x=tf.constant(X), y=Y, sample_weight=np.abs(Y[:, 0])),
}


@pytest.mark.parametrize("kind", INPUTS)
def test_every_kind_of_input(kind):
    model = train_both(small_model, lambda model: model.fit(**INPUTS[kind](), **FIT))
    assert regions(model) == {"train": 1}


@pytest.mark.core
@pytest.mark.parametrize("batch_size", [None, len(X)])
# Beside a GPU, it is a race whether plain counts the step that finds no batch.
@pytest.mark.on_the_cpu
def test_data_of_unknown_length_leaves_counters_and_seeds_as_plain_does(batch_size):
    signature = tf.TensorSpec([batch_size, 4]), tf.TensorSpec([batch_size, 1])
    data = tf.data.Dataset.from_generator(lambda: [(X, Y)] * 2, output_signature=signature)
    train_both(lambda: small_model(layers.Dropout(0.5)), lambda model: model.fit(data, **FIT))


def test_steps_fall_back_separately():
    class OnlyInTraining(layers.Layer):
        def call(self, x, training=False):
            return Callback().call(x) if training else x

    model = train_both(
        lambda: small_model(OnlyInTraining()),
        lambda model: (model.fit(X, Y, **FIT).history, model.predict(X, verbose=0)),
    )
    assert regions(model) == {"train": 2, "predict": 1}


@pytest.mark.core
@pytest.mark.parametrize("jit_compile", [True, False, "auto"])
def test_the_callback_guards_for_good_and_leaves_jit_compile(jit_compile):
    model, callback = small_model(Callback(), jit_compile=jit_compile), XlaGuard(mode="xla")
    before = model.jit_compile
    model.fit(X, Y, callbacks=[callback], **FIT)
    assert_close(model.predict(X, verbose=0), model(X))
    assert model.jit_compile == before
    assert ids(callback) == ids(model) == {"python-callback"}


def test_guard_returns_the_model_and_outlives_compile():
    model = small_model()
    assert guard(guard(model, mode="off"), mode="xla") is model
    model.compile("sgd", "mae")
    model.fit(X, Y, **FIT)
    assert regions(model) == {"train": 1}
    guard(model, mode="xla", outside="Tanh").fit(X, Y, **FIT)
    assert "user-outside" in ids(model)


def test_unguard_gives_jit_compile_back():
    model = guard(small_model(Callback(), jit_compile=True), mode="xla")
    model.fit(X, Y, **FIT)
    with pytest.raises(tf.errors.InvalidArgumentError, match="EagerPyFunc"):
        unguard(model).fit(X, Y, **FIT)
    with pytest.raises(ValueError, match="not guarded"):
        report(model)


@pytest.mark.parametrize("how", ["option", "environment"])
def test_off_is_plain(how, monkeypatch):
    if how == "environment":
        monkeypatch.setenv("KERAS_XLA_GUARD", "off")
    model = small_model(Callback(), jit_compile=True)
    guard(model, mode="off" if how == "option" else "strict").fit(X, Y, **FIT)
    assert regions(model) == {}


def test_run_eagerly_changes_nothing_and_says_so_once(caplog):
    model = guard(small_model(run_eagerly=True))
    model.fit(X, Y, validation_data=(X, Y), **FIT)
    assert ids(model) == {"not-applicable"}
    assert caplog.text.count("runs eagerly") == 1


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, keras.models.clone_model, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_is_a_working_plain_model(duplicate):
    model = guard(small_model(), mode="xla")
    model.fit(X, Y, **FIT)
    other = duplicate(model)
    other.set_weights(model.get_weights())
    assert_close(other.predict(X, verbose=0), model.predict(X, verbose=0))
    with pytest.raises(ValueError, match="not guarded"):
        report(other)


def functional(cls, **options):
    inputs = keras.Input((4,))
    return cls(inputs, layers.Dense(1)(inputs), **options)


@pytest.mark.core
def test_guarded_model_is_a_drop_in(tmp_path):
    class CustomStep(XlaGuardedModel):
        def train_step(self, data):
            return {**super().train_step(data), "rows": tf.shape(data[0])[0]}

    class Subclassed(XlaGuardedModel):
        def __init__(self):
            super().__init__(mode="xla")
            self.head = layers.Dense(1)

        def call(self, x):
            return self.head(x)

    built = [functional(XlaGuardedModel, mode="xla"), functional(CustomStep, mode="xla")]
    for model in [*built, Subclassed()]:
        model.compile("sgd", "mse")
        model.fit(X, Y, **FIT)
        assert isinstance(model, XlaGuardedModel) and isinstance(model, keras.Model)
        assert regions(model) == {"train": 1}
    assert not isinstance(functional(keras.Model), XlaGuardedModel)
    built[1].save(tmp_path / "custom.keras")
    loaded = keras.saving.load_model(tmp_path / "custom.keras", {"CustomStep": CustomStep})
    assert_close(loaded(X), built[1](X))


def test_a_typo_in_outside_is_reported_by_predict():
    model = guard(
        small_model(layers.Dropout(0.5, name="idle")), mode="xla", outside=["idle", "typo"]
    )
    model.predict(X, verbose=0)
    assert [finding.detail for finding in report(model).findings] == ["Not found: 'typo'."]


def test_a_layer_can_be_kept_outside_with_its_gradient():
    def build():
        return small_model(layers.Dense(8, name="fragile"))

    model = train_both(build, lambda m: m.fit(X, Y, **FIT), outside=["fragile", "typo"])
    placed = {layer.name: layer for layer in report(model).functions[0].layers}
    assert placed["fragile"].ops_in_xla == 0 and placed["fragile"].ops_outside >= 5
    assert "'typo'" in str(report(model)) and "outside-unmatched" in ids(model)
