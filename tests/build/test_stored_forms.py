"""A region that was lowered for one model serves the next, and only if it is the very same."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import normal, only_function, run_python, small_model, train_both

from keras_xla_guard import guard, report
from keras_xla_guard._build import region
from keras_xla_guard._cache import forms
from keras_xla_guard._graph.ir import Node

X, Y = normal(8, 4), normal(8, 1)


@pytest.fixture
def lowerings(monkeypatch):
    made, lower = [], region.lower
    monkeypatch.setattr(region, "lower", lambda *given: (made.append(given), lower(*given))[1])
    return made


def in_xla(function):
    return guard(tf.function(function), mode="xla", verbose=0)


@pytest.mark.core
def test_the_next_fold_is_not_lowered_again(lowerings):
    for seed in (1, 2):
        model = train_both(
            lambda: small_model(keras.layers.Dropout(0.3, seed=seed)),  # noqa: B023
            lambda model: model.fit(X, Y, 4, verbose=0, shuffle=False),
        )
        assert only_function(model).regions == 1
    assert len(lowerings) == 1


def looping(x, factor):
    return tf.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, tf.sin(x) * factor), (0, x))[1]


@pytest.mark.core
@pytest.mark.parametrize(
    ("function", "first", "second"),
    [
        (lambda x, rate: tf.sin(x) * rate, 0.5, 0.25),
        (lambda x, table: tf.sin(x) @ table, normal(4, 300), normal(4, 300) + 1),
        (lambda x, alpha: tf.nn.leaky_relu(tf.sin(x), alpha), 0.1, 0.3),
        (lambda x, order: tf.subtract(*[tf.sin(x), tf.cos(x)][::order]), 1, -1),
        (lambda x, order: [tf.sin(x), tf.cos(x)][::order], 1, -1),
        (lambda x, seed: x + tf.random.stateless_normal(x.shape, [seed, 0]), 1, 2),
        (looping, 0.5, 0.25),
    ],
    ids="rate constant attribute operands results seed loop-body".split(),
)
def test_a_small_difference_gets_a_form_of_its_own(function, first, second):
    for variant in (first, second):
        step = in_xla(lambda x: function(x, variant))  # noqa: B023
        expected = function(tf.constant(X), variant)
        np.testing.assert_allclose(step(tf.constant(X)), expected, rtol=1e-4, atol=1e-5)
        assert report(step).functions[0].regions == 1
    assert len(forms._in_process) == 2


def test_a_stored_form_still_holds_back_a_bad_batch(lowerings):
    def look_up(ids):
        return tf.sin(tf.gather(tf.range(5.0), ids))

    for _ in range(2):
        step = in_xla(look_up)
        np.testing.assert_allclose(step(tf.constant([1, 4])), np.sin([1, 4]), rtol=1e-6)
    assert len(lowerings) == 1
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"not in \[0, 5\)"):
        step(tf.constant([1, 5]))


def test_the_key_knows_every_field_of_a_node():
    """A new field that a pass reads must go into `xla_form._digest`."""
    hashed = "op inputs dtypes shapes attrs controls bodies always_compiled rewrite sizes bucket"
    others = "rule origin name device copied_from id is_exact is_as_written"
    assert {each.name for each in dataclasses.fields(Node)} == {*hashed.split(), *others.split()}


def test_the_oldest_forms_make_room(monkeypatch):
    monkeypatch.setattr(forms, "_MOST_BYTES_IN_MEMORY", 10)
    for key in "abc":
        forms.remember(key, b"four")
    assert [forms.recall(key) for key in "abc"] == [None, b"four", b"four"]


SCRIPT = """
    import sys
    import keras_xla_guard
    keras_xla_guard.enable_cache(sys.argv[1])
    import numpy as np, tensorflow as tf
    from keras_xla_guard._build import region
    lower = region.lower
    region.lower = lambda *given: (print("was lowered"), lower(*given))[1]
    step = keras_xla_guard.guard(tf.function(lambda x: tf.sin(x) * 0.3, jit_compile=True))
    np.testing.assert_allclose(step(tf.ones(3)), np.sin([1] * 3) * 0.3, rtol=1e-6)
    print({each.id for each in keras_xla_guard.report(step).findings})
"""


def test_the_next_process_finds_it_and_mends_a_damaged_one(tmp_path):
    assert "was lowered" in run_python(SCRIPT, tmp_path)
    (stored,) = tmp_path.glob("regions-1/*/*")
    stored.write_bytes(stored.read_bytes()[:-9])
    printed = run_python(SCRIPT, tmp_path)
    assert "was lowered" in printed and "cache-unusable" in printed
    printed = run_python(SCRIPT, tmp_path)
    assert "was lowered" not in printed and "cache-unusable" not in printed
