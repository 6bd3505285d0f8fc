"""A guard that comes or goes after a step was traced has no Python of that step run again."""

import keras
import pytest
from support import Callback, assert_close, ids, normal, small_model

from keras_xla_guard import XlaGuard, guard, report, unguard

X, Y = normal(16, 4), normal(16, 1, seed=1)


def stay(model):
    pass


def in_xla(model):
    guard(model, mode="xla", verbose=0)


def by_default(model):
    guard(model, verbose=0)


def history(api, jit_compile, changes):
    """Each change comes after the model's Python has changed too."""

    class Scale(api.layers.Layer):
        factor, traces = 1.0, 0

        def call(self, x):
            Scale.traces += 1
            return x * Scale.factor

    api.utils.set_random_seed(0)
    model = api.Sequential([api.Input((4,)), api.layers.Dense(3), Scale(), api.layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=jit_compile)
    seen, regions = [], []
    # The second size makes Keras trace for an open one, and the last goes back to the first trace.
    for change, size in zip(changes, (8, 4, 8), strict=True):
        change(model)
        seen += [model.fit(X, Y, size, verbose=0).history, model.train_on_batch(X[:8], Y[:8])]
        seen += [model.evaluate(X, Y, size, verbose=0), model.predict(X, size, verbose=0)]
        seen += [Scale.traces]
        if change is in_xla:
            assert "guard-fault" not in ids(model), report(model)
            regions = {each.name for each in report(model).functions if each.regions}
            assert regions == {"train", "test", "predict"}
        Scale.factor /= 2
        model.layers[0].trainable = False
    return seen, model.get_weights()


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_steps_go_on_with_their_traces(package, jit_compile):
    api = pytest.importorskip(package)
    expected = history(api, jit_compile, [stay] * 3)
    for changes in ([stay, in_xla, unguard], [by_default, unguard, in_xla]):
        assert_close(history(api, jit_compile, changes), expected, rtol=1e-3)


@pytest.mark.core
@pytest.mark.parametrize("method", ["fit", "train_on_batch"])
def test_a_guard_takes_over_a_trace_that_xla_has_refused(method):
    def train(model):
        return model.fit(X, Y, verbose=0) if method == "fit" else model.train_on_batch(X, Y)

    keras.utils.set_random_seed(0)
    train(plain := small_model(Callback()))
    keras.utils.set_random_seed(0)
    model = small_model(Callback(), jit_compile=True)
    with pytest.raises(Exception, match="EagerPyFunc"):
        train(model)
    train(guard(model, verbose=0))
    assert_close(model.get_weights(), plain.get_weights())


def test_a_scripts_own_wrapper_around_a_traced_step_stays():
    model, calls = small_model(), []
    model.fit(X, Y, 8, verbose=0)
    inner = model.train_function
    model.train_function = lambda iterator: calls.append(iterator) or inner(iterator)
    model.fit(X, Y, 8, verbose=0, callbacks=[XlaGuard(mode="xla", verbose=0)])
    assert len(calls) == 2 and report(model).functions[0].regions
