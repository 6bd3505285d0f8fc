"""What the user reads."""

import json

import keras
import pytest
import tensorflow as tf
from support import Callback, normal, run_python, small_model

from keras_xla_guard import guard, report

X, Y = normal(12, 4), normal(12, 1)


@pytest.mark.core
def test_a_finding_names_the_layer_and_the_line():
    model = guard(small_model(Callback(name="spectrum")), mode="xla")
    model.fit(X, Y, verbose=0)
    (finding,) = json.loads(json.dumps(report(model).to_dict()))["functions"][0]["findings"]
    assert (finding["id"], finding["layer"]) == ("python-callback", "spectrum")
    assert finding["source"]["file"].endswith("support.py")
    assert "tf.py_function(self.scale" in finding["source"]["text"]
    for heading in ("What happened", "Where", "What the guard did", "What you can do"):
        assert f"\n{heading}\n" in str(report(model))


@pytest.mark.parametrize("verbose, summaries, in_full", [(0, 0, 0), (1, 1, 0), (2, 1, 1)])
def test_each_decision_is_logged_once(verbose, summaries, in_full, caplog):
    model = guard(small_model(Callback()), mode="xla", verbose=verbose)
    model.fit(X, Y, batch_size=8, epochs=2, verbose=0)
    assert caplog.text.count("compiling the training step") == summaries
    assert caplog.text.count("[python-callback]") == summaries
    assert caplog.text.count("What happened") == in_full


def test_ops_outside_any_layer_are_credited_to_none():
    layer = keras.layers.Rescaling(2.0, name="rescale")
    guarded = guard(lambda x: tf.sin(layer(x)), mode="xla", outside="rescale")
    guarded(X)
    assert [stage.op_types for stage in report(guarded).functions[0].stages if stage.in_xla] == [
        ("Sin",)
    ]


def test_a_users_text_cannot_forge_a_log_line(caplog):
    guard(tf.sin, mode="xla", outside="%s\nERROR \x1b[2J")(X)
    assert "\nERROR" not in caplog.text and "\x1b" not in caplog.text and "ERROR" in caplog.text


def test_a_script_shows_the_log_and_keeps_its_settings():
    script = """
        import logging, keras, tensorflow as tf
        classes = [keras.Model, keras.layers.Layer, type(tf.function(lambda: 0)), tf.Graph]
        before = [dict(vars(each)) for each in classes], list(logging.root.handlers)
        from keras_xla_guard import guard
        guard(lambda x: tf.sin(x), mode="xla")(tf.ones(2))
        assert before == ([dict(vars(each)) for each in classes], logging.root.handlers)
    """
    assert "runs its one op in XLA" in run_python(script)
