"""`predict` gathers its results on the host as they come, and returns what Keras returns."""

import sys

import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, ids, normal, run_python

from keras_xla_guard import guard
from keras_xla_guard._keras import predictions

X = normal(22, 4)


@pytest.fixture(params=["keras", "tf_keras"])
def api(request, monkeypatch):
    monkeypatch.setattr(predictions, "_BYTES_PER_MOVE", 40)
    return pytest.importorskip(request.param)


def model_of(api):
    # Keras 3.4 cannot return a sparse result.
    to_sparse = tf.identity if api.__version__.startswith("3.4.") else tf.sparse.from_dense

    class Several(api.Model):
        def call(self, x):
            return {
                # Keras cannot join bfloat16 of several widths.
                "dense": [x, (tf.cast(x[:, :2], tf.bfloat16), x > 0)],
                "empty": x[:, :0],
                "text": tf.strings.as_string(x > 0),
                "scalar": tf.reduce_max(x),
                "ragged": tf.ragged.boolean_mask(x, x > 0),
                "sparse": to_sparse(tf.nn.relu(x[:, :2])),
            }

    model = Several()
    model.compile(jit_compile=False)
    return model


def batches(*shapes):
    def generate():
        yield from (X[:rows, :columns] for rows, columns in shapes)

    return tf.data.Dataset.from_generator(generate, output_signature=tf.TensorSpec([None, None]))


def assert_same(actual, expected):
    tf.nest.assert_same_structure(actual, expected)
    assert list(map(type, tf.nest.flatten(actual))) == list(map(type, tf.nest.flatten(expected)))
    assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.core
@pytest.mark.filterwarnings("ignore:Your input ran out of data")
def test_results_of_every_kind_from_inputs_of_every_kind(api):
    plain, guarded = model_of(api), guard(model_of(api), verbose=0)
    for data, options in [
        (X, {"batch_size": 4}),
        (X[:1], {}),
        (batches(*[(1, 4)] * 4, (20, 4), (0, 4), (9, 4)), {}),
        (batches(*[(3, 4)] * 4, (2, 3), (5, 4), (5, 4)), {}),
        (batches((3, 4), (2, 4)).repeat(), {"steps": 5}),
        (batches(*[(3, 4)] * 4), {"steps": 10**12}),
    ]:
        assert_same(*(each.predict(data, verbose=0, **options) for each in (guarded, plain)))
    assert "guard-fault" not in ids(guarded)


def test_hooks_get_each_batch_and_may_stop_the_job(api):
    class Watcher(api.callbacks.Callback):
        def on_predict_batch_end(self, batch, logs=None):
            seen.append(logs["outputs"])
            self.model.stop_predicting = batch == 3

    outcomes = []
    for wrap in (guard, lambda model: model):
        seen, model = [], wrap(api.Sequential([api.Input((4,)), api.layers.ReLU()]))
        outcomes.append([model.predict(X, 3, verbose=0, callbacks=[Watcher()]), seen])
    assert_same(*outcomes)


def test_several_steps_per_execution(api):
    model = guard(api.Sequential([api.Input((4,)), api.layers.ReLU()]))
    model.compile(steps_per_execution=2)
    result = model.predict(X, 2, verbose=0)
    assert_same(result, np.maximum(X, 0))
    assert result.flags.owndata and result.flags.writeable


@pytest.mark.skipif(sys.platform != "linux", reason="Reads the peak from /proc")
def test_the_host_needs_the_size_of_the_result_once():
    script = """
        import keras, numpy as np, psutil, tensorflow as tf
        from keras_xla_guard import guard

        model = guard(keras.Sequential([keras.Input((4,)), keras.layers.Dense(16384)]))
        x = np.ones((8000, 4), "float32")
        of_unknown_length = tf.data.Dataset.from_tensor_slices(x).filter(lambda _: True).batch(32)
        model.predict(x[:64], verbose=0)
        before = psutil.Process().memory_info().rss
        for data in (x, of_unknown_length):
            size = model.predict(data, verbose=0).nbytes
            peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
            assert peak - before < 1.3 * size, (peak - before) / size
        """
    run_python(script)
