"""Every compilation fails, and no op is to blame."""

import os

import pytest
import tensorflow as tf
from support import Callback, ids, normal, only_function, small_model, train_both

from keras_xla_guard import explain, report
from keras_xla_guard._compat import tf_internals

pytestmark = pytest.mark.core
X, Y = normal(10, 4), normal(10, 1)


@pytest.fixture
def break_xla(monkeypatch):
    attempts = []

    def install(message):
        def fail(inputs):
            attempts.append(message)
            raise tf.errors.InternalError(None, None, message)

        monkeypatch.setattr(tf_internals, "xla_caller", lambda *_: fail)
        return attempts

    return install


def train(model):
    return model.fit(X, Y, 4, 2, verbose=0, shuffle=False, validation_data=(X, Y))


@pytest.mark.parametrize("has_a_callback", [False, True])
@pytest.mark.parametrize(
    "message, fix",
    [
        ("libdevice not found at ./libdevice.10.bc [[{{node Sqrt_7}}]]", "xla_gpu_cuda_data_dir"),
        ("Something that no release has said yet [[{{node Sqrt_7}}]]", "even a tiny function"),
    ],
)
def test_the_job_runs_plain_and_caches_nothing(
    message, fix, has_a_callback, break_xla, tmp_path, caplog
):
    attempts = break_xla(message)
    model = train_both(
        lambda: small_model(*[Callback()] * has_a_callback), train, cache_dir=tmp_path
    )
    assert 1 <= len(attempts) <= 3 and not os.listdir(tmp_path)
    assert ids(model) == {"xla-unavailable"} and fix in " ".join(str(report(model)).split())
    assert caplog.text.count("[xla-unavailable]") == 1


def test_a_repair_takes_effect_with_the_next_model(break_xla, monkeypatch, tmp_path):
    break_xla("No PTX compilation provider is available")
    assert [each.id for each in explain(small_model(), X).findings] == ["xla-unavailable"]
    train_both(small_model, lambda model: model.train_on_batch(X, Y), cache_dir=tmp_path)
    monkeypatch.undo()
    model = train_both(small_model, lambda model: model.train_on_batch(X, Y), cache_dir=tmp_path)
    assert only_function(model).verified and not only_function(model).ops_outside
