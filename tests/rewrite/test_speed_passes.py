"""Patterns of several ops that are replaced for speed alone."""

import keras
import pytest
import tensorflow as tf
from support import assert_compiles_whole, ids, normal, only_function, train_both, with_gradient

from keras_xla_guard._choose import candidates
from keras_xla_guard._choose.autotuner import Search
from keras_xla_guard._choose.choice import Choice, Family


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

    def without_them(prepared):
        assert Family.SPEED_PASSES in new_search(prepared).untried
        return Search(Choice(frozenset({Family.SPEED_PASSES})), ())

    new_search = candidates.new_search
    monkeypatch.setattr(candidates, "new_search", without_them)
    model = train_both(
        build, lambda model: model.train_on_batch(normal(3, 5, 4), normal(3, 5, 1)), mode="auto"
    )
    assert only_function(model).ops_outside == 0 and only_function(model).regions == 1
    assert "products-merged" not in ids(model)
