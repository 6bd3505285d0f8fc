import itertools

import numpy as np
import pytest
import tensorflow as tf
from support import assert_compiles_whole, assert_runs_outside, normal, run_both, with_gradient

INDICES = np.int64([[0, 1], [0, 3], [2, 0], [2, 1]])
REPEATED = np.int64([[2, 1], [0, 3], [2, 1], [0, 0]])


def product(indices, values, dense, adjoint_a=False, adjoint_b=False):
    sparse = tf.SparseTensor(indices, values, [3, 4])
    dense = dense[:3] if adjoint_a else dense
    dense = tf.transpose(dense) if adjoint_b else dense
    return tf.sparse.sparse_dense_matmul(sparse, dense, adjoint_a, adjoint_b)


def test_every_adjoint_form_with_gradients():
    def variants(indices, values, dense):
        forms = itertools.product([False, True], repeat=2)
        real = tf.concat([product(indices, values, dense, *form) for form in forms], 0)
        pair = tf.complex(values, values * 2), tf.complex(dense, -dense)
        return real, product(indices, *pair, True, True)

    call = REPEATED, normal(4), normal(4, 5)
    guarded = assert_compiles_whole(with_gradient(variants), call, finding="op-rewritten")
    with pytest.raises(tf.errors.InvalidArgumentError, match="out of bounds|is not in"):
        guarded(*map(tf.constant, (REPEATED + 1, *call[1:])))


def test_to_dense_and_add_with_gradients():
    def variants(indices, values, dense):
        sparse, repeated = (tf.SparseTensor(each, values, [3, 4]) for each in (indices, REPEATED))
        return tf.sparse.to_dense(sparse, 2.0) * tf.sparse.add(repeated, dense), [
            tf.sparse.to_dense(repeated, validate_indices=False),
            tf.raw_ops.SparseToDense(
                sparse_indices=indices[:2, 1],
                output_shape=np.int64([5]),
                sparse_values=True,
                default_value=False,
            ),
        ]

    call = INDICES, normal(4), normal(3, 4)
    guarded = assert_compiles_whole(with_gradient(variants), call)
    with pytest.raises(tf.errors.InvalidArgumentError, match="out of order"):
        guarded(*map(tf.constant, (INDICES[[0, 1, 3, 2]], *call[1:])))


def test_a_large_product_declines_or_runs_plain():
    count = 2**15 + 1
    call = np.zeros((count, 2), np.int64), np.ones(count, "f"), np.ones((4, 2**12), "f")
    assert_runs_outside(product, call, op="SparseTensorDenseMatMul", because="too much memory")
    signature = [tf.TensorSpec([None] * each.ndim, each.dtype) for each in call]
    run_both(lambda *given: product(*given), call, signature=signature)
