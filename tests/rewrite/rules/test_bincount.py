import numpy as np
import pytest
import tensorflow as tf
from support import RETREATS, assert_compiles_whole, assert_runs_outside, ids, normal, run_both

VALUES = np.int32([[1, 1, 7, 0], [3, 4, 3, 3]])


def test_weights_rows_and_binary_counts():
    def variants(values, weights):
        def dense(values, weights, **options):
            size = tf.constant(4, values.dtype)
            return tf.raw_ops.DenseBincount(input=values, size=size, weights=weights, **options)

        none = tf.zeros([0])
        return [
            tf.raw_ops.Bincount(arr=values, size=5, weights=weights),
            tf.raw_ops.Bincount(arr=values, size=0, weights=none),
            dense(values, weights),
            dense(tf.cast(values, tf.int64), none),
            dense(values, none, binary_output=True),
            dense(values[0], weights[0]),
        ]

    weights = normal(2, 4)
    guarded = assert_compiles_whole(variants, (VALUES, weights), finding="op-rewritten")
    with pytest.raises(tf.errors.InvalidArgumentError, match="non-negative"):
        guarded(tf.constant(VALUES - 1), tf.constant(weights))


def test_a_length_that_comes_from_the_data():
    def count(values):
        return tf.math.bincount(values)

    guarded = run_both(count, VALUES, VALUES // 2)
    assert ids(guarded) & (RETREATS | {"op-rewritten", "unsafe-op"}) == {"op-rewritten"}


def test_an_unknown_rank_declines():
    def count(values):
        return tf.raw_ops.DenseBincount(input=values, size=4, weights=tf.zeros([0]))

    signature = [tf.TensorSpec(None, tf.int32)]
    assert_runs_outside(count, VALUES, signature=signature, op="DenseBincount", because="rank")
