"""What makes a region's XLA form faster must not change its results."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import RETREATS, assert_close, assert_compiles_whole, ids, normal, train_both

from keras_xla_guard import guard


def saved_shapes(nodes):
    return [node.inputs[1].shape for node in nodes if node.op == "TensorListPushBack"]


@pytest.mark.core
@pytest.mark.parametrize("layer, gates", [(keras.layers.LSTM, 4), (keras.layers.GRU, 3)])
def test_a_recurrent_layer_does_not_save_its_weights(layer, gates, compiled_nodes):
    def build():
        model = keras.Sequential([keras.Input((4, 3)), layer(5, use_cudnn=False)])
        model.compile("sgd", "mse", jit_compile=False)
        return model

    x, y = normal(2, 4, 3), normal(2, 5)
    model = train_both(build, lambda model: model.fit(x, y, 2, epochs=3, verbose=0, shuffle=False))
    saved = saved_shapes(compiled_nodes)
    assert saved and [5, 5 * gates] not in saved and not ids(model) & RETREATS


@pytest.mark.parametrize("when", ["before", "inside", "after"])
def test_a_gradient_sees_a_variable_as_its_loop_did(when):
    def run(wrap):
        scale = tf.Variable(normal(3, 3))

        def step(x):
            def change(now):
                if now == when:
                    scale.assign(scale * 0.5 + 0.1)

            with tf.GradientTape() as tape:
                tape.watch(x)
                change("before")
                hidden = x
                for _ in tf.range(3):
                    hidden = tf.tanh(hidden @ tf.sin(scale))
                    change("inside")
                change("after")
            return tape.gradient(hidden, x)

        step = wrap(step)
        return step, [step(tf.constant(normal(2, 3))) for _ in range(3)]

    step, results = run(guard(mode="xla", verify=False, verbose=0))
    assert_close(results, run(tf.function)[1])
    assert not ids(step) & RETREATS


@pytest.mark.core
@pytest.mark.parametrize("checks_the_update", [False, True])
def test_a_large_variable_that_is_read_again_stays_put_on_an_error(checks_the_update):
    moment, weight = tf.Variable(tf.ones([200, 100])), tf.Variable(tf.ones([200, 100]))

    @guard(mode="xla", verify=False, verbose=0)
    def step(x):
        if not checks_the_update:
            x = tf.debugging.check_numerics(x, "bad")
        moment.assign_add(tf.fill(moment.shape, x))
        weight.assign_sub(
            tf.debugging.check_numerics(moment, "bad") if checks_the_update else moment
        )

    step(tf.constant(1.0))
    step(tf.constant(2.0))
    with pytest.raises(tf.errors.InvalidArgumentError, match="bad"):
        step(tf.constant(np.nan))
    np.testing.assert_array_equal(weight, 1 - 2 - 4)
    np.testing.assert_array_equal(moment, np.nan if checks_the_update else 4)
    assert not ids(step) & RETREATS


@pytest.mark.core
def test_a_long_stream_keeps_every_bit():
    """Among this many words, some pairs read as NaN and some as subnormal numbers."""

    def draw(key, counter):
        return tf.raw_ops.StatelessRandomUniformFullIntV2(
            shape=[100_003], key=key, counter=counter, alg=1, dtype=tf.uint32
        )

    about_to_carry = np.array([2**64 - 1000, 7], np.uint64)
    assert_compiles_whole(draw, (np.array([2**63 + 5], np.uint64), about_to_carry))


def test_duplicates_merge_but_not_reads_across_a_write(compiled_nodes):
    def run(wrap):
        total = tf.Variable(1.0)

        def step(x):
            before = tf.sin(total * x) + tf.sin(total * x)
            total.assign_add(before)
            return tf.sin(total * x)

        step = wrap(step)
        return [step(tf.constant(2.0)) for _ in range(3)]

    assert_close(run(guard(mode="xla")), run(tf.function), 1e-4)
    assert [node.op for node in compiled_nodes].count("Sin") == 2
