"""Messages point at the user's own line, and say only what is so."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from support import normal, small_model

from keras_xla_guard import explain, guard, report
from keras_xla_guard._report import text
from keras_xla_guard._report.findings import Finding
from keras_xla_guard._report.functions import FunctionReport

IDS = np.arange(8).reshape(4, 2)


def lines(found):
    return {each.layer: each.source.text for each in found.findings if each.layer}


def make_hashing_model():
    inputs = keras.Input((2,), dtype="int64")
    small = layers.Hashing(53)(inputs)
    large = layers.Hashing(num_bins=59)(inputs)
    named = layers.Hashing(53, name="third")(inputs)
    return keras.Model(inputs, layers.Embedding(200, 2)(small + large + named))


def test_a_built_in_layer_points_to_the_line_that_made_it():
    model = guard(make_hashing_model(), mode="xla", verbose=0)
    model.predict(IDS, verbose=0)
    found = lines(report(model))
    variables = [found[layer.name].split()[0] for layer in model.layers[1:4]]
    assert variables == ["small", "large", "named"]


def test_a_layer_that_the_user_calls_points_to_that_call():
    class Ranker(keras.Model):
        def __init__(self):
            super().__init__()
            self.hashing = layers.Hashing(61, name="hashing")

        def call(self, x):
            return self.hashing(x) * 2

    assert lines(explain(Ranker(), IDS)) == {"hashing": "return self.hashing(x) * 2"}


def test_two_lines_that_fit_are_no_answer():
    first = layers.Hashing(67)
    second = layers.Hashing(67)
    model = keras.Sequential([keras.Input((2,), dtype="int64"), first, second])
    assert all("explain(model" in each for each in lines(explain(model, IDS)).values())


def test_the_summary_leaves_out_what_needs_no_attention(caplog):
    model = guard(small_model(layers.Dropout(0.5)), mode="xla")
    model.train_on_batch(normal(4, 4), normal(4, 1))
    assert "runs all" in caplog.text and "random-rewritten" not in caplog.text
    assert "random-rewritten" in str(report(model))


def test_a_dry_run_speaks_of_what_would_happen():
    found = explain(make_hashing_model(), IDS)
    for words in (str(found), found._repr_html_()):
        assert "would run" in words and "What the guard would do" in words
        assert "guard did" not in words and "Ran " not in words


def test_explain_takes_lists_and_datasets():
    x, y = normal(6, 4), normal(6, 1)
    dataset = tf.data.Dataset.from_tensor_slices((x, y)).batch(2)
    for inputs in [(x.tolist(), y.tolist()), (dataset,)]:
        (function,) = explain(small_model(), *inputs).functions
        assert function.name == "train" and function.verified


def test_a_headline_has_a_subject_where_no_op_could_be_named():
    message = text.in_full(FunctionReport("predict"), [Finding("not-finite-caught")])
    assert message.startswith("A step gave NaN or infinity in XLA, in ")
    assert "Training" not in message
