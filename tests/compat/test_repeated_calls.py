"""A call like an earlier one skips `tf.function`'s dispatch, and must reach the same trace."""

import collections

import pytest
import tensorflow as tf
from support import assert_close, normal

from keras_xla_guard import guard

pytestmark = pytest.mark.core
A, B, C = (tf.constant(normal(3, seed=seed)) for seed in range(3))


def assert_same_calls(function, *calls):
    plain, guarded = tf.function(function), guard(function, mode="xla", verbose=0)
    for call in [each for each in calls for _ in range(3)] + list(calls):
        assert_close(call(guarded), call(plain))
    assert guarded.experimental_get_tracing_count() == plain.experimental_get_tracing_count()


def test_tensors_keep_their_places():
    assert_same_calls(
        lambda pair, z: pair["b"] - 2 * pair["a"] + 5 * z,
        lambda f: f({"a": A, "b": A}, A),
        lambda f: f({"a": A, "b": B}, C),
        lambda f: f({"b": A, "a": B}, C),
        lambda f: f(z=A, pair={"a": B, "b": C}),
        lambda f: f(collections.OrderedDict(b=C, a=B), A),
    )


def test_python_values_select_their_own_traces():
    def function(x, scale=None, training=False):
        return x * {None: 1.0, "half": 0.5, 3: 3.0}[scale] + float(training)

    assert_same_calls(
        function,
        lambda f: f(A),
        lambda f: f(A, "half"),
        lambda f: f(A, 3),
        lambda f: f(A, training=True),
        lambda f: f(A[:2]),
        lambda f: f(tf.cast(A, tf.float64)),
    )


def test_a_tensor_default_and_a_variable_argument_stay_live():
    first, second = tf.Variable(A), tf.Variable(B)
    assert_same_calls(lambda x, y=C: x - y, lambda f: f(A), lambda f: f(first), lambda f: f(second))


def test_a_value_captured_at_call_time_is_read_in_each_call():
    now = []

    @guard(mode="xla", verbose=0)
    def function(x):
        graph = tf.compat.v1.get_default_graph()
        return x + graph.capture_call_time_value(lambda: now[-1], tf.TensorSpec([]))

    for step in range(5):
        now.append(tf.constant(float(step)))
        assert_close(function(A), A + step)


def test_a_tape_still_sees_the_call():
    weight = tf.Variable(B)
    function = guard(lambda x: tf.reduce_sum(x * weight**2), mode="xla", verbose=0)
    for _ in range(3):
        function(A)
    with tf.GradientTape() as tape:
        result = function(A)
    assert_close(tape.gradient(result, weight), 2 * A * B)


def test_calls_with_no_tape_one_tape_and_two_can_follow_each_other():
    def run(wrap):
        function, results = wrap(lambda x: tf.reduce_sum(tf.sin(x) ** 3)), []
        for _ in range(2):
            results.append(function(A))
            with tf.GradientTape() as tape:
                tape.watch(A)
                result = function(A)
            results.append(tape.gradient(result, A))
            with tf.GradientTape() as outer:
                outer.watch(A)
                with tf.GradientTape() as tape:
                    tape.watch(A)
                    result = function(A)
                slope = tape.gradient(result, A)
            results.append(outer.gradient(slope, A))
        return results

    assert_close(run(guard(mode="xla", verbose=0)), run(tf.function))
