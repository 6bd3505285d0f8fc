"""A guarded function is traced for the shapes that `tf.function` is, and no others."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, ids, normal

from keras_xla_guard import guard, report

pytestmark = pytest.mark.core
CALLS = [normal(2, size, 3, seed=size) for size in (4, 6, 7, 5, 9, 4)]


def traced_shapes(function, calls, mode, **tracing):
    """Compares with `tf.function`. Returns the guarded function, and the shapes of its traces."""
    shapes, outcomes = [], []

    def step(x):
        shapes.append(tuple(x.shape))
        return function(x)

    for wrap in (tf.function, functools.partial(guard, mode=mode, verbose=0)):
        shapes.clear()
        wrapped = wrap(step, **tracing)
        outcomes.append(([wrapped(each) for each in calls], list(shapes)))
    assert_close(outcomes[1][0], outcomes[0][0], atol=1e-5)
    assert outcomes[1][1] == outcomes[0][1] and "guard-fault" not in ids(wrapped)
    return wrapped, shapes


@pytest.mark.parametrize("convert", [np.asarray, tf.constant])
def test_each_shape_has_its_trace_and_the_report_names_the_option(convert):
    def function(x):
        return x * 2 if keras.ops.shape(x)[1] == 9 else x

    step, shapes = traced_shapes(function, list(map(convert, CALLS)), "auto")
    assert len(shapes) == 5 and "reduce_retracing=True" in str(report(step))


def test_a_short_last_batch_is_no_reason_to_name_it():
    step, _ = traced_shapes(tf.tanh, [normal(4, 3), normal(1, 3)] * 3, "auto")
    assert "traced-for-each-shape" not in ids(step)


@pytest.mark.parametrize(
    "word", [{"reduce_retracing": True}, {"input_signature": [tf.TensorSpec([2, None, 3])]}]
)
def test_on_the_users_word_lengths_share_a_trace_and_a_bucket(word):
    calls = list(map(tf.constant, CALLS))
    step, shapes = traced_shapes(lambda x: x * tf.reduce_mean(x, 1, True), calls, "xla", **word)
    assert shapes[-1] == (2, None, 3) and "lengths-padded" in ids(step)
    assert "traced-for-each-shape" not in ids(step)
