"""A seeded `fit` shuffles each kind of source as the installed Keras does."""

import importlib

import numpy as np
import pandas
import pytest
import tensorflow as tf
from support import assert_close, ids, normal

from keras_xla_guard import guard

pytestmark = pytest.mark.core


def sources(keras):
    """The arguments of `fit`, for rows that end in a short batch."""
    x, y = normal(22, 3), normal(22, 1)

    class Batches(getattr(keras.utils, "PyDataset", None) or keras.utils.Sequence):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return x[4 * index : 4 * index + 4], y[4 * index : 4 * index + 4]

    by_rows = {"batch_size": 4, "epochs": 3}
    yield {"x": x, "y": y, "sample_weight": np.arange(22.0), **by_rows}
    yield {"x": x, "y": y, "shuffle": "batch", **by_rows}
    yield {"x": tf.constant(x), "y": tf.constant(y), **by_rows}
    yield {"x": pandas.DataFrame(x), "y": pandas.Series(y[:, 0]), **by_rows}
    yield {"x": tf.data.Dataset.from_tensor_slices((x, y)).shuffle(9).batch(4), "epochs": 3}
    # Keras draws this order on another thread, so only a single epoch can be repeated.
    yield {"x": Batches()}
    yield {"x": (Batches()[index] for index in range(6)), "steps_per_epoch": 6}


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_each_source_is_shuffled_as_in_plain(package):
    pytest.importorskip(package)
    keras = importlib.import_module(package)

    def train(wrap):
        keras.utils.set_random_seed(3)
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, "tanh")])
        model.compile(keras.optimizers.SGD(0.05), "mse", jit_compile=False)
        wrap(model)
        weights = []
        for arguments in sources(keras):
            keras.utils.set_random_seed(4)
            model.fit(**arguments, verbose=0)
            weights.append(model.get_weights())
        return model, weights

    guarded, weights = train(lambda model: guard(model, verbose=0))
    assert_close(weights, train(lambda model: None)[1], rtol=1e-3, atol=1e-5)
    assert "guard-fault" not in ids(guarded)
