"""An exported file takes other sizes than the example's only where they are declared open."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, normal, small_model

from keras_xla_guard import export, guard

ANY_LENGTH = tf.TensorSpec((2, None, 4))


def exported(target, folder, *inputs, **options):
    assert export(target, folder, *inputs, verbose=0, **options).functions[0].verified
    return tf.saved_model.load(str(folder))


def shapes_of(loaded):
    specs = tf.nest.flatten(loaded.serve.input_signature)
    return [tuple(each.shape) for each in specs]


def scaled(x):
    """Under an open length it is traced without an error, and computes something else."""
    return tf.tanh(x) / (x.shape[1] or 1)


def total(x):
    return tf.reduce_sum(tf.tanh(x), 1)


class Scaled(keras.Model):
    def call(self, x):
        return scaled(x)


@pytest.mark.parametrize(
    ("make", "options", "shape"),
    [
        (lambda: scaled, {}, (2, 6, 4)),
        (lambda: scaled, {"mode": "off"}, (2, 6, 4)),
        (lambda: guard(scaled), {"batch_sizes": [1]}, (None, 6, 4)),
        (lambda: tf.function(scaled, [tf.TensorSpec((2, 6, 4))]), {}, (2, 6, 4)),
        (Scaled, {}, (None, 6, 4)),
    ],
)
def test_a_size_that_nobody_declared_is_refused(make, options, shape, tmp_path):
    x, shorter = tf.constant(normal(2, 6, 4)), tf.constant(normal(2, 5, 4))
    export(make(), tmp_path, x, verbose=0, **options)
    loaded = tf.saved_model.load(str(tmp_path))
    assert shapes_of(loaded) == [shape]
    assert_close(loaded.serve(x), scaled(x))
    with pytest.raises((TypeError, ValueError)):
        loaded.serve(shorter)
    # A signature, as a server calls it, leaves the check to the graph.
    for signature in loaded.signatures.values():
        with pytest.raises((TypeError, tf.errors.InvalidArgumentError), match="(?i)shape"):
            signature(shorter)


def test_each_word_opens_what_it_names(tmp_path):
    x = tf.constant(normal(2, 6, 4))
    declared = tf.function(total, [ANY_LENGTH])
    inputs = keras.Input((None, 4))
    pooling = keras.Model(inputs, keras.layers.GlobalAveragePooling1D()(inputs))
    module = tf.Module()
    module.serve = declared
    tf.saved_model.save(module, str(tmp_path / "plain"))
    restored = tf.saved_model.load(str(tmp_path / "plain"))
    for number, (target, examples, options, shape) in enumerate(
        [
            (total, [ANY_LENGTH], {}, (2, None, 4)),
            (total, [x], {"input_signature": [ANY_LENGTH]}, (2, None, 4)),
            (total, [x], {"reduce_retracing": True}, (None, None, None)),
            (declared, [], {"batch_sizes": [1]}, (None, None, 4)),
            (declared.get_concrete_function(), [x], {}, (2, None, 4)),
            (restored.serve, [x], {}, (2, None, 4)),
            (pooling, [x], {}, (None, None, 4)),
            (pooling, [ANY_LENGTH], {}, (2, None, 4)),
            (pooling, [x], {"input_signature": [ANY_LENGTH]}, (2, None, 4)),
        ]
    ):
        loaded = exported(target, tmp_path / str(number), *examples, **options)
        assert shapes_of(loaded) == [shape], number
        assert_close(loaded.serve(x[:, :5]), target(x[:, :5]), atol=1e-5)


def test_an_open_size_means_at_every_length_what_it_does_to_tf_function(tmp_path):
    plain = tf.function(scaled, [ANY_LENGTH])
    loaded = exported(plain, tmp_path, normal(2, 6, 4))
    for length in (6, 5, 7):
        x = normal(2, length, 4)
        assert_close(loaded.serve(x), plain(x))


def test_specs_nest_among_examples(tmp_path):
    class Tagger(keras.Model):
        def __init__(self):
            super().__init__()
            self.embedding = keras.layers.Embedding(5, 3)

        def call(self, inputs):
            return total(self.embedding(inputs["ids"])) * inputs["weights"]

    model, ids = Tagger(), tf.TensorSpec((None, None), tf.int32)
    loaded = exported(model, tmp_path, {"ids": ids, "weights": normal(2, 3)})
    assert shapes_of(loaded) == [(None, None), (None, 3)]
    batch = {"ids": np.full((3, 7), 4, "int32"), "weights": normal(3, 3)}
    assert_close(loaded.serve(batch), model(batch), atol=1e-5)


def test_a_spec_alone_runs_in_xla_up_to_the_made_up_size(tmp_path, miscompile):
    miscompile("Tanh", lambda op, x: op.keep(x)[0] + 1)
    export(tf.tanh, tmp_path, tf.TensorSpec((None, None)), batch_sizes=[2], verify=False, verbose=0)
    serve = tf.saved_model.load(str(tmp_path)).serve
    shapes = ([32, 32], [2, 32], [2, 9], [3, 32], [2, 33])
    assert [float(serve(tf.zeros(shape))[0, 0]) for shape in shapes] == [1, 1, 1, 0, 0]


def test_bad_specs_are_refused_by_name(tmp_path):
    model, x, spec = small_model(), normal(2, 4), tf.TensorSpec

    def look_up(ids):
        return tf.gather(x, ids + 2) * 2

    for error, words, target, inputs, options in [
        (ValueError, "known rank", total, [spec(None)], {}),
        (ValueError, "only for a `tf.TensorSpec`", total, [tf.RaggedTensorSpec((2, None))], {}),
        (ValueError, "No example can be made up", total, [spec((), tf.variant)], {}),
        (ValueError, "(?s)is not in.*Give an example", look_up, [spec((3,), tf.int32)], {}),
        (ValueError, "does not fit the target", model, [spec((None, 5))], {}),
        (ValueError, "does not fit the target", model, [spec((None, 4), tf.string)], {}),
        (ValueError, "takes 1 inputs", model, [spec((None, 4))] * 2, {}),
        (ValueError, r"shape \(2, 4\) does not fit", total, [x], {"input_signature": [ANY_LENGTH]}),
        (TypeError, "takes a list", model, [x], {"input_signature": spec((None, 4))}),
        (TypeError, "takes a list", total, [x], {"input_signature": [(None, 4)]}),
    ]:
        with pytest.raises(error, match=words):
            export(target, tmp_path / "out", *inputs, **options)
    assert not (tmp_path / "out").exists()
