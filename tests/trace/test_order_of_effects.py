"""What the user's graph orders stays in order, wherever something could tell."""

import threading
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, ids, normal, run_both, run_python, small_model, train_both

from keras_xla_guard import guard

pytestmark = pytest.mark.core
xla = guard(mode="xla", verbose=0)


@pytest.mark.parametrize("nest", [tf.function, lambda function: function], ids=["nested", "flat"])
def test_a_critical_section_loses_no_update(nest):
    counter, section = tf.Variable(0.0), tf.CriticalSection()

    def slowly(value):
        time.sleep(0.001)
        return value

    @nest
    def bump():
        old = tf.numpy_function(slowly, [tf.exp(counter * 0) + counter], tf.float32, False)
        return counter.assign(tf.reshape(old, []) * 1)

    step = xla(lambda: section.execute(bump))
    threads = [threading.Thread(target=lambda: [step() for _ in range(20)]) for _ in range(3)]
    step()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert float(counter) == 61


def test_a_callback_sees_a_variable_as_its_control_edges_say():
    weight, seen = tf.Variable(0.0), []
    set_to = tf.function(lambda value: weight.assign(value))

    def look():
        time.sleep(0.02)
        seen.append(float(weight))

    def step(x):
        with tf.control_dependencies([set_to(tf.sin(x))]):
            looked = tf.py_function(look, [], [])
        with tf.control_dependencies([looked]):
            weight.assign(tf.constant(7.0))

    guarded = xla(step)
    for _ in range(3):
        guarded(tf.constant(0.0))
    assert seen == [0.0] * 3 and float(weight) == 7


@pytest.mark.parametrize("steps, examples", [(2, 40), (4, 40), (4, 43)])
def test_the_last_batches_of_an_epoch_are_applied(steps, examples):
    x, y = normal(examples, 4), normal(examples, 1)
    train_both(
        lambda: small_model(keras.layers.Dropout(0.3), steps_per_execution=steps),
        lambda model: model.fit(x, y, 8, epochs=2, verbose=0, shuffle=False),
    )


@pytest.mark.parametrize("sign", [1, -1])
def test_optionals_that_pass_between_functions_under_nested_tapes(sign):
    def second_derivative(wrap):
        function = wrap(lambda x: tf.cond(x[0] > 0, lambda: tf.sin(x), lambda: x * x))
        x = sign * tf.ones(3)
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = tf.reduce_sum(function(x) ** 2)
            penalty = tf.reduce_sum(inner.gradient(y, x) ** 2)
        return function, outer.gradient(penalty, x)

    guarded, result = second_derivative(xla)
    assert_close(result, second_derivative(tf.function)[1], rtol=1e-4)
    assert "guard-fault" not in ids(guarded)


@pytest.mark.cpu_only("On the simulator a bad index raises, and on a card it does not.")
def test_a_failed_check_keeps_any_loop_from_running_on(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        """
import signal, tensorflow as tf
from keras_xla_guard import guard

def descend(x, stride):
    while x > 0:
        x -= stride
    return x

def asserted(x, stride):
    tf.debugging.assert_positive(stride)
    return descend(x, stride)

def gathered(x, stride):
    return descend(x, tf.gather([0.0, 1.0], tf.cast(stride * 2 - 1, tf.int32)))

def in_a_branch(x, stride):
    tf.debugging.assert_positive(stride)
    return tf.cond(x > 0, lambda: descend(x, stride), lambda: x)

def in_an_earlier_region(x, stride):
    tf.debugging.assert_positive(stride)
    return tf.sin(tf.math.special.dawsn(descend(x, stride)))

for step in (asserted, gathered, in_a_branch, in_an_earlier_region):
    guarded = guard(step, mode="xla", verbose=0)
    signal.alarm(60)
    guarded(tf.constant(5.0), tf.constant(1.0))
    try:
        guarded(tf.constant(5.0), tf.constant(0.0))
    except tf.errors.InvalidArgumentError:
        print("raised")
"""
    )
    assert run_python("import runpy, sys; runpy.run_path(sys.argv[1])", script).count("raised") == 4


def test_a_misread_graph_is_noticed_and_the_users_function_runs(monkeypatch):
    from keras_xla_guard._trace import importer

    def misread(graph):
        for node in graph.nodes:
            node.op = "Cos" if node.op == "Sin" else node.op

    monkeypatch.setattr(importer, "order_updates_around_fetches", misread)
    guarded = run_both(lambda x: tf.sin(x) * np.float32(2), normal(3), rtol=0, atol=0)
    assert ids(guarded) == {"guard-fault"}
