"""Keras 2 (`tf_keras`), through every entry point and the command line."""

import copy
import json
import pickle

import numpy as np
import pytest
import tensorflow as tf
from support import RETREATS, assert_close, ids, normal, only_function, run_python

from keras_xla_guard import XlaGuard, XlaGuardedModel, explain, export, guard, report, unguard
from keras_xla_guard._cli.main import main

tf_keras = pytest.importorskip("tf_keras")
layers = tf_keras.layers
QUIET = {"mode": "xla", "verbose": 0}
X, Y = np.random.default_rng(0).integers(0, 20, (40, 3)), normal(40, 1)


def build(make=tf_keras.Model, **compile_arguments):
    tf_keras.utils.set_random_seed(0)
    inputs = tf_keras.Input((3,), dtype="int64", name="ids")
    x = layers.IntegerLookup(vocabulary=list(range(0, 20, 2)), name="lookup")(inputs)
    x = layers.Flatten()(layers.Embedding(11, 4)(x))
    x = layers.Dropout(0.2, seed=1)(layers.Dense(8, "tanh", name="hidden")(x))
    model = make(inputs, layers.Dense(1)(x))
    model.compile("adam", "mse", metrics=["mae"], **compile_arguments)
    return model


def use(model, **fit):
    options = {"batch_size": 16, "verbose": 0}
    history = model.fit(X, Y, epochs=2, shuffle=False, validation_data=(X, Y), **options, **fit)
    results = [history.history, model.evaluate(X, Y, **options)]
    if model.steps_per_execution.numpy() == 1:
        results.append(model.train_on_batch(X, Y))
    return [results, model.predict(X, **options), model.get_weights()]


@pytest.mark.parametrize("way", ["callback", "guard", "class"])
def test_each_way_in_trains_as_plain_does(way):
    expected = use(build())
    model = build(lambda *a: XlaGuardedModel(*a, **QUIET)) if way == "class" else build()
    model = guard(model, **QUIET) if way == "guard" else model
    actual = use(model, callbacks=[XlaGuard(**QUIET)] * (way == "callback"))
    assert_close(actual, expected, 2e-4, 1e-5)
    functions = report(model).functions
    assert [each.name for each in functions] == ["train", "test", "predict"]
    assert all(each.regions and each.verified for each in functions)
    assert not ids(model) & {*RETREATS, "input-pipeline"}


@pytest.mark.parametrize("arguments", [{"jit_compile": True}, {"steps_per_execution": 2}])
def test_it_takes_over_from_the_models_own_switches(arguments):
    expected = use(build(steps_per_execution=arguments.get("steps_per_execution")))
    model = guard(build(**arguments), **QUIET)
    assert_close(use(model), expected, 2e-4, 1e-5)
    assert report(model).functions[0].regions and not ids(model) & {*RETREATS, "input-pipeline"}
    assert model.jit_compile == arguments.get("jit_compile")


def test_findings_name_the_layer_and_the_line_that_made_it():
    model = build()
    guard(model, outside=[model.get_layer("hidden")], **QUIET).fit(X, Y, verbose=0)
    found = {each.id: each for each in report(model).findings}
    assert (found["lookup-table"].layer, found["user-outside"].layer) == ("lookup", "hidden")
    assert "layers.IntegerLookup(" in found["lookup-table"].source.text
    assert "user-outside" in {each.id for each in explain(build(), X, Y, outside="hidden").findings}


def test_a_short_job_says_so():
    model = build()
    model.fit(X, Y, 10, epochs=3, verbose=0, callbacks=[XlaGuard(verbose=0)])
    assert "too-short" in ids(model)


def test_explain_moves_nothing():
    model = build()
    before = model.get_weights()
    (function,) = explain(model, X[:8], Y[:8]).functions
    assert function.name == "train" and function.regions and function.verified
    assert_close(model.get_weights(), before, 0, 0)


def test_a_subclass_with_keras_2_layers_is_refused():
    class Mixed(XlaGuardedModel):
        def __init__(self):
            super().__init__(**QUIET)
            self.blocks = [layers.Dense(1)]

        def call(self, x):
            return self.blocks[0](x)

    model = Mixed()
    model.compile("sgd", "mse")
    with pytest.raises(TypeError, match=r"guard\(model\)"):
        model.fit(normal(8, 2), normal(8, 1), verbose=0)


def test_a_guarded_model_saves_exports_and_is_unguarded(tmp_path):
    model = guard(build(), **QUIET)
    model.fit(X, Y, verbose=0)
    expected = model(X)
    for name in ("saved", "model.keras"):
        model.save(tmp_path / name)
        assert_close(tf_keras.models.load_model(tmp_path / name)(X), expected)
    assert export(model, tmp_path / "served", X).functions[0].verified
    loaded = tf.saved_model.load(str(tmp_path / "served"))
    assert_close(loaded.serve(X), expected)
    with pytest.raises(ValueError, match="not guarded"):
        report(unguard(model))


def test_a_hand_written_loop():
    def train(wrap):
        model = build()

        def step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
            model.optimizer.minimize(loss, model.trainable_weights, tape)
            return loss

        step = wrap(step)
        return step, [step(X, Y) for _ in range(3)]

    step, losses = train(guard(**QUIET))
    assert_close(losses, train(tf.function)[1])
    assert only_function(step).regions


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_the_command_explains_its_files(name, tmp_path, capfd):
    build().save(tmp_path / name)
    assert main(["explain", str(tmp_path / name), "--json"]) == 0
    (function,) = json.loads(capfd.readouterr().out)["functions"]
    assert function["regions"] and function["findings"][0]["layer"] == "lookup"


def test_the_command_runs_a_legacy_script(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import os; os.environ['TF_USE_LEGACY_KERAS'] = '1'\n"
        "import tensorflow as tf\n"
        "model = tf.keras.Sequential([tf.keras.layers.Dense(1)])\n"
        "assert type(model).__module__.startswith('tf_keras')\n"
        "model.compile('sgd', 'mse')\n"
        "model.fit(tf.ones([8, 2]), tf.ones([8]), 4, verbose=0)\n"
    )
    command = "from keras_xla_guard._cli.main import main; raise SystemExit(main())"
    assert "the training step runs all" in run_python(command, "run", "--mode", "xla", script)


def test_it_is_not_imported_for_a_keras_3_user():
    run_python("""
        import sys, keras, numpy as np, keras_xla_guard
        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        callback = keras_xla_guard.XlaGuard(mode="xla", outside="Relu")
        model.fit(np.ones([4, 2]), np.ones(4), callbacks=[callback])
        assert "tf_keras" not in sys.modules
    """)


def pickled(model):
    """Keras 2 pickles only built models."""
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize(
    "duplicate, is_built",
    [(copy.copy, False), (copy.deepcopy, False), (copy.deepcopy, True), (pickled, True)],
)
def test_a_copy_is_a_plain_model(duplicate, is_built):
    def build():
        model = tf_keras.Sequential([tf_keras.layers.Dense(1)])
        if is_built:
            model.build((None, 4))
        return model

    model, x = guard(build()), normal(3, 4)
    model.make_predict_function()
    other = duplicate(model)
    assert vars(other).keys() == vars(duplicate(build())).keys()
    assert_close(other.predict(x, verbose=0), other(x))
    assert model.built == is_built
    with pytest.raises(ValueError, match="not guarded"):
        report(other)
