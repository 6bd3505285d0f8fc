"""The guard finds the loop that asks for a step function, and only that one."""

import pytest
from support import assert_close, ids, normal

from keras_xla_guard import guard
from keras_xla_guard._keras import methods

pytestmark = pytest.mark.core
X, Y = normal(22, 3), normal(22, 1, seed=1)


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_a_loop_is_found_past_a_wrapper_once_it_has_its_callbacks(package, monkeypatch):
    keras = pytest.importorskip(package)
    jobs, start_job = [], methods.start_job

    def noted(*arguments):
        jobs.append(start_job(*arguments))
        return jobs[-1]

    monkeypatch.setattr(methods, "start_job", noted)

    class AsksOutOfTurn(keras.callbacks.Callback):
        def set_model(self, model):
            super().set_model(model)
            model.make_train_function()

        def on_epoch_end(self, epoch, logs=None):
            self.model.make_train_function()

    def train(wrap):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse", jit_compile=False)
        make = wrap(model).make_train_function
        model.make_train_function = lambda: make()
        model.fit(X, Y, 4, 2, 0, [AsksOutOfTurn()])
        return model

    guarded = train(lambda model: guard(model, verbose=0))
    assert_close(guarded.get_weights(), train(lambda model: model).get_weights())
    assert [job.why_not_driven for job in jobs] == [""]
    assert "guard-fault" not in ids(guarded)
