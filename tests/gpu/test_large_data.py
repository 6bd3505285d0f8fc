"""Arrays and results that are larger than the card stay on the host."""

import numpy as np
import pytest
import tensorflow as tf
from support import normal

from keras_xla_guard import guard
from keras_xla_guard._keras import predictions

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["keras", "tf_keras"])
def api(request):
    return pytest.importorskip(request.param)


def device_bytes_for(job):
    tf.config.experimental.reset_memory_stats("GPU:0")
    before = tf.config.experimental.get_memory_info("GPU:0")["current"]
    result = job()
    return tf.config.experimental.get_memory_info("GPU:0")["peak"] - before, result


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_results_leave_the_device_several_batches_at_a_time(api, monkeypatch, steps_per_execution):
    moves, move = [], predictions.Output._move
    monkeypatch.setattr(predictions.Output, "_move", lambda *a: moves.append(move(*a)))
    model = api.Sequential([api.Input((4,)), api.layers.Dense(8192)])
    model.compile(steps_per_execution=steps_per_execution)
    x = normal(8192, 4)
    kernel, bias = model.get_weights()
    peak, result = device_bytes_for(lambda: guard(model).predict(x, 32, verbose=0))
    np.testing.assert_allclose(result[::61], x[::61] @ kernel + bias, atol=1e-3)
    assert peak < result.nbytes / 3 and len(moves) <= len(x) / 32 / 4


@pytest.mark.parametrize("batch_size", [32, 160])
@pytest.mark.parametrize("class_weight", [None, {0: 2.0, 1: 1.0}])
def test_whole_arrays_are_not_copied_to_the_device(api, batch_size, class_weight):
    model = guard(api.Sequential([api.Input((8192,)), api.layers.Dense(1)]))
    model.compile(api.optimizers.SGD(1e-6), "mse")
    x, y = np.ones((6400, 8192), "float32"), np.zeros((6400, 1), "float32")
    peak, _ = device_bytes_for(
        lambda: model.fit(x, y, batch_size, class_weight=class_weight, verbose=0)
    )
    assert peak < x.nbytes / 2
