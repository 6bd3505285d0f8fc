"""Patterns of several ops that are replaced for speed alone."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import (
    assert_close,
    assert_compiles_whole,
    ids,
    normal,
    only_function,
    run_both,
    train_both,
    with_gradient,
)

from keras_xla_guard._graph.ir import LOOPS
from keras_xla_guard._rewrite import loop_products
from keras_xla_guard._rewrite.slice_gradients import slices_added_by
from keras_xla_guard._runtime import families
from keras_xla_guard._schedule.variants import Family, Variant


def batched_products(nodes):
    return sum(node.op == "BatchMatMulV2" for node in nodes)


@pytest.mark.core
@pytest.mark.parametrize("shape", [(3, 5, 4), (1, 5, 4), (2, 3, 1, 4)])
@pytest.mark.parametrize("is_sized", [True, False])
def test_a_shared_kernel_gets_its_gradient_from_one_product(shape, is_sized, compiled_nodes):
    specs = [tf.TensorSpec([None] * len(shape)), tf.TensorSpec([None, None])]
    assert_compiles_whole(
        with_gradient(tf.matmul),
        (normal(*shape), normal(4, 6, seed=1)),
        signature=None if is_sized else specs,
        finding="products-merged",
        atol=1e-5,
    )
    assert batched_products(set(compiled_nodes)) == 2


@pytest.mark.parametrize(
    "left, right, options",
    [
        ((3, 5, 4), (3, 4, 6), {}),
        ((2, 1, 5, 4), (3, 4, 6), {}),
        ((5, 4), (3, 4, 6), {}),
        ((3, 4, 5), (4, 6), {"transpose_a": True}),
        ((3, 5, 4), (6, 4), {"transpose_b": True}),
        ((5, 4), (3, 5, 6), {"transpose_a": True}),
    ],
)
def test_other_batched_products_keep_their_gradients(left, right, options):
    product = with_gradient(lambda x, y: tf.matmul(x, y, **options))
    assert_compiles_whole(product, (normal(*left), normal(*right, seed=1)), atol=1e-5)


def reading_an_array(x):
    items, state = tf.TensorArray(x.dtype, tf.shape(x)[0]).unstack(x), tf.zeros_like(x[0])
    for t in tf.range(tf.shape(x)[0]):
        state = tf.tanh(state + items.read(t))
    return state


def reading_items_again(x):
    items = tf.TensorArray(x.dtype, 5, clear_after_read=False).unstack(x)
    state = tf.zeros_like(x[0])
    for t in tf.range(7):
        state = tf.tanh(state * items.read(t // 2) + items.read(t % 3))
    return state + items.read(0)


def slicing(x):
    state = tf.zeros_like(x[0])
    for t in tf.range(tf.shape(x)[0]):
        state = tf.tanh(state * x[t] + x[-1 - t])
    return state


def slicing_windows_that_overlap(x):
    state = tf.zeros_like(x[:, :2])
    for t in tf.range(tf.shape(x)[1] - 1):
        state = tf.tanh(state + x[:, t : t + 2])
    return state


@pytest.mark.core
@pytest.mark.parametrize(
    "function", [reading_an_array, reading_items_again, slicing, slicing_windows_that_overlap]
)
def test_the_gradient_of_a_slice_is_added_in_place(function, compiled_nodes):
    calls = normal(5, 4, 3), normal(5, 4, 3, seed=1)
    assert_compiles_whole(with_gradient(function), *calls, finding="updated-in-place", atol=1e-5)
    bodies = [node.bodies[1] for node in compiled_nodes if node.op in LOOPS]
    in_loops = [node for body in bodies for node in body.nodes]
    assert not any(node.op == "TensorListReserve" or slices_added_by(node) for node in in_loops)


def writing_items_again(x):
    items = tf.TensorArray(x.dtype, 3)
    state = tf.zeros_like(x[0])
    for t in tf.range(5):
        state = tf.tanh(state + x[t])
        items = items.write(t % 3, state)
    return items.stack()


@pytest.mark.core
def test_an_overwritten_item_passes_no_gradient_on():
    calls = normal(5, 4, 3), normal(5, 4, 3, seed=1)
    assert_compiles_whole(with_gradient(writing_items_again), *calls, atol=1e-5)


def recurrence(x, kernel, steps):
    state = x
    for _ in tf.range(6):
        if steps <= 0:
            break
        steps -= 1
        state = tf.tanh(state @ kernel)
    return state


def recurrence_that_uses_its_kernel_thrice(x, kernel, steps):
    def body(t, state):
        return t + 1, tf.tanh(tf.sin(state @ kernel) @ kernel) + kernel[0]

    return tf.while_loop(lambda t, _: t < steps, body, (0, x), maximum_iterations=6)[1]


def recurrence_that_changes_its_kernel(x, kernel, steps):
    def body(t, state, kernel):
        return t + 1, tf.tanh(state @ kernel), 0.9 * kernel

    return tf.while_loop(lambda t, *_: t < steps, body, (0, x, kernel), maximum_iterations=6)[1]


@pytest.mark.core
@pytest.mark.parametrize("rows", [1, 2, 40])
def test_a_recurrent_kernel_gets_its_gradient_after_the_loop(rows):
    """Also where the loop ends early, or never starts."""
    specs = [tf.TensorSpec([None, 8]), tf.TensorSpec([8, 8]), tf.TensorSpec([], tf.int32)]
    calls = [(normal(rows, 8, seed=n), normal(8, 8) / 3, tf.constant(n)) for n in (6, 2, 0, 9)]
    function = with_gradient(recurrence_that_uses_its_kernel_thrice)
    assert_compiles_whole(function, *calls, signature=specs, finding="products-merged", atol=1e-4)


@pytest.mark.parametrize("function", [recurrence, recurrence_that_changes_its_kernel])
def test_other_loops_keep_the_gradients_of_their_kernels(function):
    calls = [(normal(2, 8, seed=n), normal(8, 8) / 3, tf.constant(n)) for n in (6, 2)]
    run_both(with_gradient(function), *calls, atol=1e-4)


@pytest.mark.parametrize("rows, saved_rows", [(2, 2), (3, 0)])
def test_rows_are_saved_only_if_their_product_is_much_larger(rows, saved_rows):
    x, gradient = normal(rows, 8), normal(rows, 8, seed=1)
    *saved, rest = loop_products._split_rows(tf.constant(gradient), tf.constant(x))
    assert [len(each) for each in saved] == [saved_rows] * 2
    assert_close(rest + tf.matmul(saved[1], saved[0], True), tf.matmul(x, gradient, True))


@pytest.mark.filterwarnings("ignore:.*a mask attached")
@pytest.mark.parametrize("layer", [keras.layers.LSTM, keras.layers.GRU, keras.layers.SimpleRNN])
def test_masked_recurrent_layers_train_as_in_plain(layer):
    def build():
        model = keras.Sequential(
            [
                keras.Input((6,), dtype="int32"),
                keras.layers.Embedding(9, 8, mask_zero=True),
                layer(8, return_sequences=True, go_backwards=True),
                layer(8),
            ]
        )
        model.compile("sgd", "mse", jit_compile=False)
        return model

    tokens = np.arange(36).reshape(6, 6) % 9
    model = train_both(
        build, lambda model: model.fit(tokens, normal(6, 8), 2, shuffle=False, verbose=0).history
    )
    assert {"updated-in-place", "products-merged"} <= ids(model)


def test_a_plan_can_do_without_them(determinism, monkeypatch):
    class Projection(keras.layers.Layer):
        def build(self, shape):
            self.kernel = self.add_weight(shape=(4, 1))

        def call(self, x):
            return tf.matmul(tf.sin(x), self.kernel)

    def build():
        model = keras.Sequential([keras.Input((5, 4)), Projection()])
        model.compile("adam", "mse", jit_compile=False)
        return model

    def without_them(prepared, needs_xla):
        assert Family.SPEED_PASSES in first_guess(prepared, needs_xla)[1]
        return Variant(frozenset({Family.SPEED_PASSES})), ()

    first_guess = families.first_guess
    monkeypatch.setattr(families, "first_guess", without_them)
    model = train_both(
        build, lambda model: model.train_on_batch(normal(3, 5, 4), normal(3, 5, 1)), mode="auto"
    )
    assert only_function(model).ops_outside == 0 and only_function(model).regions == 1
    assert "products-merged" not in ids(model)
