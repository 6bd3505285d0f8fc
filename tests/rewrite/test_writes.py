"""A region whose flag is down leaves every variable as it was, and copies no table for that."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, ids, normal, only_function, train_both

from keras_xla_guard import guard, report


def copies_a_table(nodes, rows):
    return any(
        n.op == "SelectV2"
        and n.inputs[1].node.op == "ReadVariableOp"
        and rows in n.inputs[1].node.inputs[0].shape
        for n in nodes
    )


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "rmsprop", "adam"])
def test_each_optimizer_replays_a_held_back_step_from_the_old_rows(
    optimizer, miscompile, compiled_nodes
):
    miscompile("Erf", lambda op, x: op.keep(x)[0] * (x / x))
    tokens = np.random.default_rng(0).integers(12, size=(32, 3))
    scales = np.ones((32, 1), "float32")
    scales[20] = 0

    def build():
        given, scale = keras.Input((3,), dtype="int64"), keras.Input((1,))
        mean = keras.layers.GlobalAveragePooling1D()(keras.layers.Embedding(99, 4)(given))
        model = keras.Model([given, scale], keras.ops.erf(keras.layers.Dense(1)(mean) * scale))
        model.compile(optimizer, "mse", jit_compile=False)
        return model

    model = train_both(
        build, lambda model: model.fit([tokens, scales], normal(32, 1), 4, shuffle=False, verbose=0)
    )
    assert "not-finite-caught" in ids(model)
    assert optimizer not in ("sgd", "adagrad") or not copies_a_table(compiled_nodes, 99)


@pytest.mark.parametrize("in_a_branch", [False, True])
def test_a_scatter_that_the_check_has_read_is_undone(in_a_branch, miscompile, compiled_nodes):
    miscompile("Erf", lambda op, x: op.keep(x)[0] * (x / x))

    def run(wrap):
        table, other = tf.Variable(tf.ones([99, 2])), tf.Variable(tf.ones([99, 2]))

        def step(rows, x):
            table.scatter_add(tf.IndexedSlices(x, rows))
            table.scatter_nd_update([[1]], [[7.0, 8.0]])
            result = tf.math.erf(tf.gather(table, rows) * x)
            if not in_a_branch or tf.reduce_sum(rows) > 0:
                other.scatter_sub(tf.IndexedSlices(x, rows))
            return result

        wrapped, rows = wrap(step), tf.constant([1, 5, 5])
        results = [wrapped(rows, tf.fill([3, 2], each)) for each in (1.0, 2.0, 0.5)]
        results.append(wrapped(rows, tf.constant([[0.0, 1], [2, 3], [4, 5]])))
        return wrapped, [results, table.numpy(), other.numpy()]

    guarded, actual = run(guard(mode="xla", verbose=0))
    assert_close(actual, run(tf.function)[1])
    assert ids(guarded) == {"not-finite-caught"}, report(guarded)
    assert in_a_branch or not copies_a_table(compiled_nodes, 99)


def test_a_large_table_is_updated_inside_xla_unless_a_loop_does_it():
    table = tf.Variable(tf.ones([100_000, 16]))

    def step(rows):
        table.scatter_sub(tf.IndexedSlices(tf.tanh(tf.gather(table, rows) * 2) / 4, rows))

    def steps(rows):
        for _ in tf.range(2):
            step(rows)

    once, in_a_loop = guard(step, mode="xla"), guard(steps, mode="xla")
    once(tf.range(8))
    assert_close(table[7:9, 0], np.float32([1 - np.tanh(2) / 4, 1]))
    assert only_function(once).ops_outside == 0 and only_function(once).verified
    in_a_loop(tf.range(8))
    assert "large-table" in ids(in_a_loop)


def test_loss_scaling_writes_nothing_in_a_step_that_another_check_holds_back():
    keras.mixed_precision.set_global_policy("mixed_float16")
    tokens = np.random.default_rng(0).integers(12, size=(32, 3))
    tokens[29] = 99

    def build():
        stack = [keras.layers.Embedding(99, 4), keras.layers.Flatten(), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((3,), dtype="int64"), *stack])
        model.compile("adam", "mse", jit_compile=False)
        return model

    def train(model):
        with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
            model.fit(tokens, normal(32, 1) / 10, 4, shuffle=False, verbose=0)

    model = train_both(build, train, rtol=2e-2, atol=2e-3)
    assert only_function(model).verified
