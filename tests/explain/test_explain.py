"""`explain`: every obstacle from a dry run that moves nothing, and the compiler's output."""

import json
import pickle
import random
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import Callback, assert_close, normal, small_model

from keras_xla_guard import explain, guard, report

X, Y = normal(6, 4), normal(6, 1)


def found(explained):
    return {(finding.id, finding.op) for finding in explained.findings}


def state_of(model):
    variables = model.variables + model.optimizer.variables + model.metrics_variables
    return [variable.numpy() for variable in variables]


@pytest.mark.core
def test_training_goes_on_as_if_nothing_had_been_explained(caplog):
    outcomes = []
    for is_explained in (False, True):
        keras.utils.set_random_seed(0)
        model = small_model(keras.layers.Dropout(0.5), optimizer="sgd")
        if is_explained:
            (step,) = explain(model, X, Y, np.ones(6)).functions
            assert (step.name, step.regions, step.ops_outside) == ("train", 1, 0) and step.verified
        model.train_on_batch(X, Y)
        outcomes.append([state_of(model), tf.random.normal([]), random.random()])
    assert_close(*outcomes, rtol=0, atol=0)
    # TensorFlow's warning about retracing counts the models of earlier tests too.
    assert not [record for record in caplog.records if "retracing" not in record.getMessage()]
    with pytest.raises(ValueError, match="not guarded"):
        report(model)


def test_every_obstacle_at_once_with_no_callback_run_and_no_batch_taken():
    calls, total = [], tf.Variable(0.0)
    batches = iter(tf.data.Dataset.from_tensor_slices(X))

    def step(batches, scale=2.0):
        x = tf.tanh(next(batches)) * scale
        x = tf.ensure_shape(tf.py_function(lambda x: calls.append(x) or x, [x], tf.float32), [4])
        total.assign_add(tf.reduce_sum(tf.sin(x)))
        return tf.strings.as_string(total)

    explained = explain(step, batches)
    assert {"input-pipeline", "python-callback", "string-op"} <= {f.id for f in explained.findings}
    assert not calls and total.numpy() == 0 and not explained.functions[0].verified
    assert_close(next(batches), X[0])


@pytest.mark.parametrize("device, is_behind_a_callback", [(None, 0), (None, 1), ("GPU", 0)])
def test_what_only_the_compiler_knows(device, is_behind_a_callback, monkeypatch):
    monkeypatch.setattr("keras_xla_guard._rewrite.prepare.diagnose", lambda *arguments: {})

    def step(x):
        return tf.sin(tf.linalg.logm(tf.cos(x)))

    x = tf.eye(2, dtype=tf.complex64)
    if is_behind_a_callback:
        fetch = lambda: tf.ensure_shape(tf.py_function(pytest.fail, [], x.dtype), x.shape)  # noqa: E731
        explained = explain(lambda: step(fetch()), outside="EagerPyFunc")
    else:
        explained = explain(step, x, device=device)
    assert ("compile-error", "MatrixLogarithm") in found(explained), explained
    assert explained.functions[0].regions == 2


def test_a_gpu_that_is_not_there(tmp_path):
    weights = tf.Variable(normal(4, 4))

    def step(x, counts):
        return x @ weights, tf.nn.conv2d(counts, tf.ones([2, 2, 1, 1], tf.int32), 1, "VALID")

    explained = explain(step, X, np.ones((1, 3, 3, 1), "int32"), device="GPU")
    assert found(explained) == {("no-kernel", "Conv2D")}
    assert explained.functions[0].device == "GPU"
    if not tf.config.list_logical_devices("GPU"):
        assert not explained.functions[0].verified and "match" not in str(explained)
        assert "Planned for a GPU, and not verified" in str(explained)
        (region,) = json.loads(explained.save_ir(tmp_path).read_text())["regions"]
        assert region["files"] == ["region_1/hlo.txt"] and "need a GPU" in region["note"]


def test_what_lowering_cannot_express_is_no_obstacle():
    table = tf.Variable(normal(4))

    def step(rows):
        table.scatter_mul(tf.IndexedSlices(tf.sin(tf.cast(rows, tf.float32)), rows))

    assert not explain(step, tf.constant([0, 1]), device="GPU").findings


def test_a_training_step_that_takes_x_alone():
    class Counter(keras.Model):
        def __init__(self):
            super().__init__()
            self.total = self.add_weight(shape=(), initializer="zeros")

        def train_step(self, data):
            self.total.assign_add(tf.reduce_sum(data))
            return {"total": self.total.value}

    model = Counter()
    model.compile()
    (step,) = explain(model, X, step="train").functions
    assert step.name == "train" and step.verified and model.total.numpy() == 0


def test_a_model_with_two_inputs():
    inputs = [keras.Input((4,)), keras.Input((1,))]
    model = keras.Model(inputs, keras.layers.Concatenate(name="both")(inputs))
    (step,) = explain(model, [X, Y.astype("float64")], device="GPU").functions
    assert step.name == "predict" and [layer.name for layer in step.layers] == ["both"]


def test_a_guarded_function_lends_its_options_and_is_left_alone():
    guarded = guard(lambda x: tf.sin(tf.cos(x)), outside="Sin", mode="strict")
    assert found(explain(guarded, X, device="GPU")) == {("user-outside", "Sin")}
    assert found(explain(guarded, X, device="GPU", outside="sine")) == {("outside-unmatched", "")}
    assert not report(guarded).functions
    with pytest.raises(ValueError, match="explain"):
        report(guarded).save_ir("unused")


def test_the_functions_of_a_saved_model(tmp_path):
    module = tf.Module()
    module.weights = tf.Variable(normal(4, 2))
    module.serve = tf.function(
        lambda x: tf.strings.as_string(x @ module.weights),
        input_signature=[tf.TensorSpec([None, 4])],
    )
    tf.saved_model.save(module, str(tmp_path), signatures=module.serve)
    loaded = tf.saved_model.load(str(tmp_path))
    signature = loaded.signatures["serving_default"]
    for function, example in ((loaded.serve, X), (signature, X), (signature, {"x": X})):
        explained = explain(function, example)
        assert ("string-op", "AsString") in found(explained) and explained.functions[0].verified
    assert pickle.loads(pickle.dumps(explained)) == explained
    with pytest.raises(TypeError, match="cannot be called"):
        explain(loaded, X)


@pytest.mark.parametrize(
    "inputs, options, message",
    [
        ((), {}, "one example batch"),
        ((X, Y), {}, "not compiled"),
        ((iter([X]),), {}, "never reads from a dataset"),
        ((X,), {"device": "TPU"}, "`device` must be"),
        ((X,), {"step": "fit"}, "`step` must be"),
        ((X,), {"outsde": "a"}, "Did you mean"),
    ],
)
def test_mistakes_are_named(inputs, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        explain(keras.Sequential([keras.Input((4,)), keras.layers.ReLU()]), *inputs, **options)


def test_the_compilers_output_after_xla_has_run_here(tmp_path):
    class Loop(keras.layers.Layer):
        def call(self, x):
            return tf.while_loop(lambda x: tf.reduce_sum(x) < 9, lambda x: [tf.exp(x)], [x])[0]

    callback = Callback()
    model = small_model(callback, Loop(name="..loop"))
    folder = tmp_path / "a folder"
    first, second = json.loads(explain(model, X).save_ir(folder).read_text())["regions"]
    assert model.layers[0].name in first["layers"] and "..loop" in second["layers"]
    for region, op in ((first, " tanh("), (second, " while(")):
        hlo, optimized, *llvm = [(folder / file).read_text() for file in region["files"]]
        assert op in hlo and op in optimized and hlo != optimized and not region["note"]
        assert any(re.search(r"^define .*@", text, re.MULTILINE) for text in llvm)
    assert next(callback.calls) == 0


def test_new_output_replaces_the_old_and_nothing_else(tmp_path):
    folder, notes = tmp_path / "ir", tmp_path / "ir" / "region_1" / "notes.txt"
    explain(tf.exp, X).save_ir(folder)
    notes.write_text("mine")
    index = explain(tf.strings.length, tf.constant(["a"])).save_ir(folder)
    assert {path for path in folder.rglob("*") if path.is_file()} == {index, notes}


def test_an_example_that_fails_plain_says_so():
    model = keras.Sequential([keras.Input((2,), dtype="int32"), keras.layers.Embedding(3, 2)])
    (function,) = explain(model, np.int32([[1, 7]])).functions
    (finding,) = function.findings
    assert finding.id == "example-fails" and "7 is not in [0, 3)" in finding.detail
    assert not function.verified
