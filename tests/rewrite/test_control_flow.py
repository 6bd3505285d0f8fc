import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    RETREATS,
    assert_compiles_whole,
    ids,
    normal,
    only_function,
    run_both,
    train_both,
    with_gradient,
)

pytestmark = pytest.mark.core
SEQUENCES = [tf.TensorSpec([None, None, 3])]
KERNEL = normal(3, 3, seed=1)


def counted(frames):
    def body(index, state):
        return index + 1, tf.tanh(state @ KERNEL + frames[:, index])

    return tf.while_loop(lambda i, _: i < tf.shape(frames)[1], body, (0, frames[:, 0]))[1]


def backwards_in_twos(frames):
    index, state = tf.shape(frames)[1] - 1, frames[:, 0]
    while index >= 0:
        state, index = tf.sin(state) * frames[:, index], index - 2
    return state


def with_a_break(frames):
    state = frames[:, 0]
    for index in tf.range(tf.shape(frames)[1]):
        state = tf.tanh(tf.concat([state, frames[:, index]], 1)[:, 2:5])
        if tf.reduce_sum(state) > 1:
            break
    return state


def nested(frames):
    state = frames[:, 0]
    for outer in tf.range(2):
        for inner in tf.range(tf.shape(frames)[1]):
            state = tf.tanh(state + frames[:, inner] * frames[:, outer])
    return state


def mapped(frames):
    return tf.map_fn(lambda rows: tf.reduce_mean(tf.tanh(rows @ KERNEL), 0), frames)


def growing(frames):
    state, states = frames[:, 0], tf.TensorArray(tf.float32, size=0, dynamic_size=True)
    for index in tf.range(tf.shape(frames)[1]):
        state = tf.tanh(state + frames[:, index])
        states = states.write(index, state)
    return states.stack()


def branch(frames):
    return tf.cond(
        frames[0, 0, 0] > 0, lambda: tf.exp(frames) * frames, lambda: tf.tanh(frames) + 1
    )


def loop_in_a_branch(frames):
    return tf.cond(frames[0, 0, 0] > 0, lambda: counted(frames), lambda: frames[:, 0] ** 2)


def branch_in_a_loop(frames):
    state = frames[:, 0]
    for index in tf.range(tf.shape(frames)[1]):
        state = tf.sin(state) * state if index % 2 == 0 else state + frames[:, index]
    return state


def cases(frames):
    choices = [lambda: branch(frames), lambda: frames**2, lambda: tf.sin(frames)]
    return tf.switch_case(tf.cast(frames[0, 0, 0] < 0, tf.int32), choices)


@pytest.mark.parametrize(
    "function",
    [
        counted,
        backwards_in_twos,
        with_a_break,
        nested,
        mapped,
        growing,
        branch,
        loop_in_a_branch,
        branch_in_a_loop,
        cases,
    ],
)
def test_control_flow_compiles_with_its_gradient(function):
    calls = normal(2, 4, 3), -normal(2, 4, 3), normal(1, 3, 3)
    assert_compiles_whole(with_gradient(function), *calls, signature=SEQUENCES, atol=1e-5)


def test_a_bound_is_reported():
    assert_compiles_whole(with_gradient(counted), normal(2, 4, 3), finding="loop-bounded")


def test_a_bound_from_the_data_compiles_for_each_value():
    def power(x, times):
        return tf.while_loop(lambda i, _: i < times, lambda i, y: (i + 1, tf.sin(y) * x), (0, x))[1]

    guarded = run_both(with_gradient(power), *[(normal(3), np.int32(n)) for n in (2, 0, 5)])
    assert "loop-bounded" in ids(guarded) and not ids(guarded) & RETREATS


def uncounted(x):
    while tf.reduce_sum(x * x) > 0.1:
        x = tf.tanh(x @ KERNEL) * 0.1
    return x


def with_a_callback(x):
    for _ in tf.range(3):
        x = tf.tanh(x @ KERNEL)
        x *= tf.reshape(tf.numpy_function(np.max, [tf.stop_gradient(x)], tf.float32), [])
    return x


@pytest.mark.parametrize("function", [uncounted, with_a_callback])
def test_the_body_is_compiled_when_the_loop_cannot_be(function):
    guarded = run_both(with_gradient(function), normal(2, 3), atol=1e-5)
    stages = only_function(guarded).stages
    assert not any("MatMul" in stage.op_types for stage in stages if not stage.in_xla)
    assert any(stage.depth and stage.compilations for stage in stages)


def test_a_branch_in_a_loop_that_tensorflow_runs():
    def function(x):
        while tf.reduce_sum(x * x) > 0.1:
            x = (tf.sin(x) * x if x[0] > 0 else tf.tanh(x)) / 2
        return x

    assert not ids(run_both(with_gradient(function), normal(3))) & RETREATS


def test_loops_in_the_style_of_tensorflow_1():
    def ctc(logits):
        return tf.nn.ctc_loss([[1, 2]], logits, [2], [4], logits_time_major=False, blank_index=0)

    assert not ids(run_both(with_gradient(ctc), normal(1, 4, 3), atol=1e-5)) & RETREATS


def test_recurrent_layers_compile_whole():
    def build():
        recurrent = keras.layers.Bidirectional(keras.layers.GRU(3, use_cudnn=False))
        body = [keras.layers.Embedding(5, 3, mask_zero=True), recurrent, keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((None,), dtype="int32"), *body])
        model.compile("sgd", "mse", jit_compile=False)
        return model

    tokens = np.random.default_rng(0).integers(0, 5, (6, 4))
    model = train_both(build, lambda m: m.fit(tokens, normal(6, 1), 4, 2, 0, shuffle=False))
    assert (only_function(model).regions, only_function(model).ops_outside) == (1, 0)


@pytest.mark.core
def test_a_loop_that_gathers_from_an_array_compiles_whole_and_checks_its_indices():
    def sample(x, places):
        recent = tf.TensorArray(tf.float32, 4).unstack(tf.ones((4, 3)))
        for i in tf.range(6):
            recent = recent.write(i % 4, x)
            for _ in tf.range(2):
                x = tf.sin(x) + tf.reduce_mean(recent.gather(places), 0) / 4
        return x

    guarded = assert_compiles_whole(sample, (normal(3), np.int32([0, 3])))
    with pytest.raises(tf.errors.InvalidArgumentError):
        guarded(tf.ones(3), tf.constant([0, 4]))
