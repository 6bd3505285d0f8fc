"""Every built-in callback of both generations, with each kind of its settings, does as unguarded.

The guarded model has learned to merge its steps before the callback comes.
"""

import contextlib
import functools
import importlib
import io
import pathlib
import random
import re

import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, ids, normal, train_until

from keras_xla_guard import guard, report

pytestmark = pytest.mark.core
X, Y = normal(96, 4), normal(96, 1, seed=1)
WEIGHTS = "{epoch}.weights.h5"
# These need a server or a further library, or are the parts of Keras's own loop.
NOT_RUN = {"Callback", "CallbackList", "OrbaxCheckpoint", "RemoteMonitor"}
NOT_RUN |= {"BaseLogger", "SidecarEvaluatorModelExport"}


def show(batch, logs):
    print(batch, float(logs["loss"]))


SETTINGS = {
    "BackupAndRestore": [
        {"backup_dir": "backup", "delete_checkpoint": False, "save_freq": each}
        for each in ("epoch", 7)
    ],
    "CSVLogger": [{"filename": "log.csv"}],
    "EarlyStopping": [{"min_delta": 9, "restore_best_weights": True, "verbose": 1}],
    "History": [{}],
    "LambdaCallback": [{"on_epoch_end": print}, {"on_train_batch_end": show}],
    "LearningRateScheduler": [{"schedule": lambda epoch, rate: float(rate) / 2, "verbose": 1}],
    "ModelCheckpoint": [
        {"filepath": WEIGHTS, "save_weights_only": True, "verbose": 1, **more}
        for more in (
            {},
            {"save_freq": 7},
            {"save_best_only": True},
        )
    ],
    "ProgbarLogger": [{}],
    "ReduceLROnPlateau": [{"patience": 0, "min_delta": 9, "verbose": 1}],
    "SwapEMAWeights": [{}, {"swap_on_epoch": True}],
    "TensorBoard": [{"update_freq": each, "write_graph": False} for each in ("epoch", "batch", 5)],
    "TerminateOnNaN": [{}],
}
CASES = [
    (package, name, place)
    for package in ("keras", "tf_keras")
    for name, each in SETTINGS.items()
    for place in range(len(each))
]


def new_model(keras):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    optimizer = keras.optimizers.SGD(0.01, use_ema=True, ema_momentum=0.5)
    model.compile(optimizer, "mse", metrics=["mae"], jit_compile=False)
    return model


@functools.cache
def models_of(package):
    keras = importlib.import_module(package)
    plain, guarded = new_model(keras), guard(new_model(keras), verbose=0)
    plain.fit(X, Y, 4, verbose=0)
    train_until(guarded, "steps-merged", lambda: guarded.fit(X, Y, 4, epochs=20, verbose=0))
    return plain, guarded


def state_of(model):
    own = model.optimizer.variables
    return [*model.weights, *(own() if callable(own) else own)]


def content_of(path, keras):
    """The numbers in a file that a callback has written."""
    if "tfevents" in path.name:
        events = tf.compat.v1.train.summary_iterator(str(path))
        found = [(e.step, v) for e in events for v in e.summary.value if v.tensor.dtype == 1]
        return [(step, value.tag, tf.make_ndarray(value.tensor)) for step, value in found]
    if path.suffix == ".h5":
        model = new_model(keras)
        model.load_weights(path)
        return model.get_weights()
    return numbers_in(path.read_text()) if path.suffix in (".csv", ".json") else []


def numbers_in(text):
    return [float(each) for each in re.findall(r"nan|\d+\.?\d*(?:e-?\d+)?", text)]


def outcome(model, keras, make_callback, y, folder):
    folder.mkdir()
    with (
        contextlib.redirect_stdout(io.StringIO()) as printed,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.chdir(folder)
        arguments = {"validation_data": (X, Y), "shuffle": False, "callbacks": [make_callback()]}
        history = model.fit(X, y, 4, epochs=3, verbose=0, **arguments).history
    # Keras 2's BackupAndRestore deletes this attribute, which the next fit needs.
    vars(model).setdefault("_training_state", None)
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    names = [re.sub(r"tfevents.*", "", str(path.relative_to(folder))) for path in files]
    return [
        history,
        [each.numpy() for each in state_of(model)],
        names,
        [content_of(path, keras) for path in files],
        numbers_in(re.sub(r"\d+m?u?s\b|.*ETA.*|.*━.*[^\n]\r", "", printed.getvalue())),
    ]


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
@pytest.mark.parametrize("package, name, place", CASES)
def test_files_logs_and_weights(package, name, place, tmp_path):
    keras = pytest.importorskip(package)
    if not hasattr(keras.callbacks, name):
        pytest.skip(f"{package} has no {name}")
    plain, guarded = models_of(package)
    draw, y = random.Random(f"{name}{place}"), Y.copy()
    if name == "TerminateOnNaN":
        y[draw.randrange(len(y))] = np.nan
    settings = dict(SETTINGS[name][place])
    if package == "tf_keras" and "on_train_batch_end" in settings:
        settings = {"on_batch_end": show}
    if package == "tf_keras" and name == "ProgbarLogger":
        settings = {"count_mode": "steps"}
    outcomes = []
    for model in (plain, guarded):
        for variable in state_of(model):
            variable.assign(np.full(variable.shape, 0.01).astype(variable.numpy().dtype))
        make = functools.partial(getattr(keras.callbacks, name), **settings)
        outcomes.append(outcome(model, keras, make, y, tmp_path / str(len(outcomes))))
    assert_close(outcomes[1], outcomes[0], rtol=1e-3, atol=1e-4)
    assert "guard-fault" not in ids(guarded), report(guarded)


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_no_built_in_callback_is_left_out(package):
    callbacks = pytest.importorskip(package).callbacks
    built_in = {name for name in dir(callbacks) if isinstance(getattr(callbacks, name), type)}
    assert built_in - NOT_RUN <= SETTINGS.keys()


@pytest.mark.parametrize("where", ["instance", "class", "base class", "subclass"])
def test_a_replaced_method_sees_each_batch(where, monkeypatch, tmp_path):
    keras = importlib.import_module("keras")
    kind, seen = keras.callbacks.ModelCheckpoint, []
    if where == "subclass":
        kind = type("ModelCheckpoint", (kind,), {"__module__": kind.__module__})
    callback = kind(str(pathlib.Path(tmp_path, WEIGHTS)), save_weights_only=True)
    owner, name = (callback if where == "instance" else kind), "_should_save_on_batch"
    if where == "base class":
        owner, name = keras.callbacks.Callback, "on_batch_begin"
    model = models_of("keras")[1]
    monkeypatch.setattr(
        owner, name, lambda *_, **__: seen.append(int(model.optimizer.iterations.numpy()))
    )
    model.fit(X, Y, 4, verbose=0, callbacks=[callback])
    assert np.diff(sorted(set(seen))).tolist() == [1] * 23
