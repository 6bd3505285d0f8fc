"""Random calls of `fit`, `evaluate` and `predict`: all that a script can see is as in plain.

Both models live through all the calls, and the guarded one merges steps by its own decision.
CALLS=500 draws more of them.
"""

import contextlib
import functools
import importlib
import io
import itertools
import os
import re
import warnings

import numpy as np
import pandas
import pytest
import tensorflow as tf
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from support import assert_close, ids, normal, train_until

from keras_xla_guard import XlaGuard, guard, report

pytestmark = pytest.mark.core

BATCH = 4


def python_dataset(keras, x, y):
    class Rows(getattr(keras.utils, "PyDataset", None) or keras.utils.Sequence):
        def __len__(self):
            return -(-len(x) // BATCH)

        def __getitem__(self, index):
            rows = slice(index * BATCH, (index + 1) * BATCH)
            return np.float32(x[rows]), np.float32(y[rows])

    return Rows()


def dataset(keras, x, y):
    return tf.data.Dataset.from_tensor_slices((np.float32(x), np.float32(y))).batch(BATCH)


ARRAYS = {
    "arrays": lambda x, y: (x, y),
    "tensors": lambda x, y: (tf.constant(x, tf.float32), tf.constant(y, tf.float32)),
    "frames": lambda x, y: (pandas.DataFrame(x), pandas.Series(y[:, 0])),
}
STREAMS = {
    "dataset": dataset,
    "shuffled dataset": lambda *data: dataset(*data).shuffle(5),
    "dataset of unknown length": lambda *data: dataset(*data).filter(lambda *_: True),
    "generator": lambda *data: (each for each in dataset(*data).repeat(3).as_numpy_iterator()),
    "PyDataset": python_dataset,
}
CALLS = st.fixed_dictionaries(
    {
        "method": st.sampled_from(["fit", "fit", "fit", "evaluate", "predict"]),
        "input": st.sampled_from([*ARRAYS, *ARRAYS, *STREAMS]),
        "rows": st.sampled_from([3, 41, 150]),
        "shuffle": st.sampled_from([True, True, False, "batch"]),
        "weights": st.sampled_from([None, None, "sample_weight", "class_weight"]),
        "validation": st.sampled_from([None, "validation_split", "validation_data"]),
        "steps": st.sampled_from([None, None, None, 7, 50]),
        "verbose": st.sampled_from([0, 1, 2]),
        "callbacks": st.sets(st.sampled_from(["epochs", "batches", "stop", "NaN", "early"])),
        "mistake": st.sampled_from([None] * 6 + ["rows", "NaN"]),
    }
)


def callbacks_for(keras, names, seen):
    def recorder(hooks):
        callback = keras.callbacks.Callback()
        for hook in hooks:
            setattr(callback, hook, functools.partial(record, hook))
        return callback

    def record(hook, *arguments, logs=None):
        seen.append((hook, arguments, logs))

    class Stop(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.model.stop_training = epoch == 1

    hooks = [name for name in dir(keras.callbacks.Callback) if name.startswith("on_")]
    made = {
        "epochs": lambda: recorder([name for name in hooks if "batch" not in name]),
        "batches": lambda: recorder([name for name in hooks if "_batch" in name[3:]]),
        "stop": Stop,
        "NaN": keras.callbacks.TerminateOnNaN,
        "early": lambda: keras.callbacks.EarlyStopping("loss", min_delta=9, patience=1),
    }
    return [made[name]() for name in sorted(names)]


def arguments_for(keras, call):
    x = normal(call["rows"], 4, dtype="float64")
    y, is_fit = np.float64(x[:, :1] > 0), call["method"] == "fit"
    x[len(x) // 2] = np.nan if call["mistake"] == "NaN" else x[0]
    arguments = {"steps_per_epoch" if is_fit else "steps": call["steps"]}
    if call["input"] in STREAMS:
        # Keras shuffles a PyDataset on another thread, with Python's global generator.
        arguments.update(
            x=STREAMS[call["input"]](keras, x, y), **{"shuffle": False} if is_fit else {}
        )
    else:
        arguments["x"], labels = ARRAYS[call["input"]](x, y[call["mistake"] == "rows" :])
        arguments["batch_size"] = BATCH
        if call["method"] != "predict":
            arguments["y"] = labels
            if call["weights"] == "sample_weight":
                arguments["sample_weight"] = np.arange(len(x)) % 3
        if is_fit:
            arguments["shuffle"] = call["shuffle"]
            if call["weights"] == "class_weight":
                arguments["class_weight"] = {0: 1.0, 1: 2.0}
            if call["validation"] == "validation_split":
                arguments["validation_split"] = 0.25
    if is_fit:
        arguments["epochs"] = 3
        if call["validation"] == "validation_data":
            arguments.update(validation_data=(x[:21], y[:21]), validation_batch_size=BATCH)
    return arguments


def state_of(model):
    variables = model.optimizer.variables
    return [*model.variables, *(variables() if callable(variables) else variables)]


def last_lines(printed):
    """The last bar of each epoch and all other lines, without their times and numbers."""
    text = re.sub(r"\x1b\[\d+m|\x08|[\d.e+-]*\d[a-z]*(/step|/epoch)?", "", printed)
    lines = [line.split() for line in text.replace("\r", "\n").splitlines() if line.strip()]
    runs = itertools.groupby(lines, lambda words: words[0].startswith("/"))
    return [line for is_a_bar, run in runs for line in list(run)[-is_a_bar:]]


def observe(keras, model, call):
    keras.utils.set_random_seed(call["rows"])
    seen, printed = [], io.StringIO()
    callbacks = callbacks_for(keras, call["callbacks"], seen)
    with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stdout(printed):
        warnings.simplefilter("always", UserWarning)
        try:
            result = getattr(model, call["method"])(
                **arguments_for(keras, call), verbose=call["verbose"], callbacks=callbacks
            )
            result = getattr(result, "history", result)
        except (ValueError, TypeError, tf.errors.OpError) as error:
            result = f"{type(error).__name__}: {str(error)[:40]}"
    said = [str(each.message) for each in caught if each.category is UserWarning]
    numbers = [result, seen, [each.numpy() for each in state_of(model)]]
    return numbers, (said, last_lines(printed.getvalue()))


def build(keras):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    stack = [keras.Input((4,)), layers.Dense(3, "tanh"), layers.Dense(1)]
    # Keras 2 keeps a dropout's place in its stream out of reach, so the models could not be reset.
    stack[2:2] = [layers.Dropout(0.25)] if keras.__name__ == "keras" else []
    model = keras.Sequential(stack)
    model.compile(keras.optimizers.SGD(0.01, 0.5), "mse", metrics=["mae"], jit_compile=False)
    return model


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_any_call_is_as_in_plain(package):
    pytest.importorskip(package)
    keras = importlib.import_module(package)
    x, y = normal(4001, 4), normal(4001, 1)
    # Beside a GPU, it is a race whether plain counts the step that finds no batch.
    with tf.device("CPU:0"):
        plain = build(keras)
        plain.fit(x[:5], y[:5], BATCH, verbose=0)
    guarded = guard(build(keras), verbose=0)
    start = [each.numpy() for each in state_of(plain)]
    train_until(guarded, "steps-merged", lambda: guarded.fit(x, y, BATCH, verbose=0))

    @seed(0)
    @settings(
        max_examples=int(os.environ.get("CALLS", 30)),
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(CALLS)
    def compare(call):
        outcomes = []
        for model in (plain, guarded):
            for variable, value in zip(state_of(model), start, strict=True):
                variable.assign(value)
            with tf.device("CPU:0") if model is plain else contextlib.nullcontext():
                outcomes.append(observe(keras, model, call))
        (expected, expected_text), (actual, text) = outcomes
        tf.nest.assert_same_structure(actual, expected)
        assert_close(actual, expected, rtol=1e-3, atol=1e-5)
        assert text == expected_text

    compare()
    assert "guard-fault" not in ids(guarded), report(guarded)


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
@pytest.mark.parametrize("nest", [list, dict])
def test_the_callbacks_first_fit_shuffles_nests_as_plain_does(package, nest):
    pytest.importorskip(package)
    keras = importlib.import_module(package)

    def weights(callbacks):
        keras.utils.set_random_seed(1)
        inputs = {"b": keras.Input((2,), name="b"), "a": keras.Input((1,), name="a", dtype="int64")}
        x = {"b": normal(22, 2, dtype="float64"), "a": np.arange(22)[:, None] % 3}
        embedded = keras.layers.Flatten()(keras.layers.Embedding(3, 2)(inputs["a"]))
        output = keras.layers.Dense(1)(keras.layers.Multiply()([inputs["b"], embedded]))
        model = keras.Model(inputs if nest is dict else list(inputs.values()), output)
        model.compile("sgd", "mse", jit_compile=False)
        for _ in range(2):
            data = x if nest is dict else list(x.values())
            model.fit(data, normal(22, 1), 4, 3, 0, callbacks, validation_split=0.2)
        return model.get_weights()

    assert_close(weights([XlaGuard(verbose=0)]), weights([]))
