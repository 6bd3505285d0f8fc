"""On a release that the tests have not run on, or without a private module, a script still runs."""

import pytest
from support import assert_close, ids, normal, run_python

from keras_xla_guard import XlaGuard, guard, report
from keras_xla_guard._compat import releases
from keras_xla_guard._keras import methods
from keras_xla_guard._keras.driver import StepDriver

X, Y = normal(20, 4), normal(20, 1, seed=1)


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
@pytest.mark.parametrize("way", ["guard", "callback"])
def test_keras_runs_its_own_loop_around_guarded_steps(package, way, monkeypatch, caplog):
    api = pytest.importorskip(package)
    monkeypatch.setattr(releases, "untested", lambda package: f"{package} 9.9.9")
    for name in ("guarded_method", "call_that_asks", "start_job"):
        monkeypatch.delattr(methods, name)

    def train(wrap, callbacks):
        api.utils.set_random_seed(0)
        model = api.Sequential([api.Input((4,)), api.layers.Dense(1)])
        model.compile("sgd", "mse", jit_compile=False)
        fit = wrap(model).fit(X, Y, 8, 2, 0, callbacks, validation_split=0.2)
        return model, (fit.history, model.predict(X, verbose=0))

    if way == "guard":
        model, outcome = train(lambda model: guard(model, mode="xla"), [])
    else:
        model, outcome = train(lambda model: model, [XlaGuard(mode="xla")])
    assert_close(outcome, train(lambda model: model, [])[1])
    assert ids(model) == {"untested-release"} and caplog.text.count(f"{package} 9.9.9") == 1
    assert sum(bool(each.regions) for each in report(model).functions) == 3
    assert not isinstance(model.train_function, StepDriver)


WITHOUT_PRIVATE_MODULES = """
import builtins, importlib, sys
import keras, numpy as np, tensorflow as tf

def is_refused(name, importer):
    is_private = name.startswith(("tensorflow.", "keras.src", "tf_keras.src"))
    return is_private and importer.startswith("keras_xla_guard") and name.startswith(sys.argv[1])

def refusing(load):
    def checked(name, *args, **kwargs):
        if is_refused(name, sys._getframe(1).f_globals.get("__name__", "")):
            raise ImportError(f"No module named {name!r}")
        return load(name, *args, **kwargs)
    return checked

builtins.__import__ = refusing(builtins.__import__)
importlib.import_module = refusing(importlib.import_module)
from keras_xla_guard import *

x = np.linspace(0, 1, 80, dtype="float32").reshape(20, 4)

def train(wrap=lambda model: model, callbacks=()):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
    model.compile("sgd", "mse")
    wrap(model).fit(x, x, 8, 2, 0, list(callbacks))
    model.fit(tf.data.Dataset.from_tensors((x, x)), verbose=0)
    return model.predict(x, verbose=0), model(x), unguard(model).predict(x, verbose=0)

expected = train()
np.testing.assert_allclose(train(lambda m: guard(m, mode="xla")), expected, atol=1e-5)
np.testing.assert_allclose(train(callbacks=[XlaGuard()]), expected, atol=1e-5)
np.testing.assert_allclose(guard(tf.sin)(x), np.sin(x), atol=1e-5)
"""


@pytest.mark.parametrize(
    "missing", ["", "keras", "tensorflow.python.eager.polymorphic_function"], ids=repr
)
def test_no_private_module_is_needed(missing):
    """Each module whose name starts like that is missing."""
    run_python(WITHOUT_PRIVATE_MODULES, missing)
