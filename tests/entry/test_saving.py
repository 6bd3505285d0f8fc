"""A guarded model leaves no trace in its files, and a saved one can be guarded."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, normal, only_function, run_python, small_model

from keras_xla_guard import XlaGuardedModel, guard

X, Y = normal(8, 4), normal(8, 1)


@pytest.mark.core
def test_saved_and_exported_models_load_without_the_package(tmp_path):
    inputs = keras.Input((4,))
    stand_in = XlaGuardedModel(inputs, keras.layers.Dense(1)(inputs), mode="xla")
    stand_in.compile("adam", "mse")
    np.save(tmp_path / "x.npy", X)
    for name, model in {"guarded": guard(small_model(), mode="xla"), "stand_in": stand_in}.items():
        model.fit(X, Y, verbose=0)
        np.save(tmp_path / f"{name}.npy", model.predict(X, verbose=0))
        model.save(tmp_path / f"{name}.keras")
        model.export(str(tmp_path / name))
    script = """
        import os, sys
        sys.modules["keras_xla_guard"] = None
        import keras, numpy as np, tensorflow as tf
        os.chdir(sys.argv[1])
        x = np.load("x.npy")
        for name in ("guarded", "stand_in"):
            loaded = keras.saving.load_model(name + ".keras").predict(x, verbose=0)
            exported = tf.saved_model.load(name)
            for got in (loaded, exported.serve(x)):
                np.testing.assert_allclose(got, np.load(name + ".npy"), atol=1e-5)
                print("agrees")
    """
    assert run_python(script, tmp_path).count("agrees") == 4


@pytest.mark.core
def test_a_loaded_saved_model_is_guarded(tmp_path):
    model = small_model(keras.layers.Hashing(5, output_mode="int"), keras.layers.Embedding(5, 2))
    model.export(str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    layered = keras.Sequential([keras.layers.TFSMLayer(str(tmp_path))])
    served = guard(loaded.serve, mode="xla")
    signature = guard(loaded.signatures["serving_default"], mode="xla")
    for _ in range(2):
        assert_close(served(X), loaded.serve(X))
        assert_close(signature(tf.constant(X)), loaded.serve(X))
        assert_close(guard(layered, mode="xla").predict(X, verbose=0), loaded.serve(X))
    for guarded in (served, signature, layered):
        assert only_function(guarded).regions and only_function(guarded).ops_outside


def test_a_guarded_function_saves_as_a_plain_one(tmp_path):
    module = tf.Module()
    module.double = guard(lambda x: x * 2, input_signature=[tf.TensorSpec([None, 4])])
    module.double(X)
    tf.saved_model.save(module, str(tmp_path))
    assert_close(tf.saved_model.load(str(tmp_path)).double(X), X * 2)
