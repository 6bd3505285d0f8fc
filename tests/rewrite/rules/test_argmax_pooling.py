import numpy as np
import tensorflow as tf
from support import assert_compiles_whole, assert_runs_outside, normal, run_both, with_gradient


def test_ties_overlaps_and_margins_with_gradients():
    def variants(x):
        pooled, places = zip(
            tf.nn.max_pool_with_argmax(x, 2, 2, "VALID"),
            tf.nn.max_pool_with_argmax(x, 3, 2, "SAME", include_batch_in_index=True),
            tf.nn.max_pool_with_argmax(x, [1, 2], [3, 1], "SAME"),
            strict=True,
        )
        return tf.concat([tf.reshape(each, [-1]) for each in pooled], 0), places

    x, signature = normal(2, 7, 6, 3).round() - 1, [tf.TensorSpec([None, None, None, 3])]
    assert_compiles_whole(with_gradient(variants), x, signature=signature, finding="op-rewritten")


def test_nan_and_infinity():
    x = np.random.default_rng(0).choice(np.float32([np.nan, -np.inf, 1]), (1, 5, 5, 4))
    assert_compiles_whole(lambda x: tf.nn.max_pool_with_argmax(x, 2, 2, "SAME"), x)


def test_an_index_outside_its_window_gives_plains_result():
    def unpool(x, places):
        window = {"ksize": [1, 1, 2, 1], "strides": [1, 1, 2, 1], "padding": "VALID"}
        return tf.raw_ops.MaxPoolGradWithArgmax(input=x, grad=x[:, :, :2], argmax=places, **window)

    x = normal(1, 1, 4, 1)
    run_both(unpool, *((x, np.int64(each).reshape(1, 1, 2, 1)) for each in ([1, 2], [3, 0])))


def test_a_large_window_declines():
    def pool(x):
        return tf.nn.max_pool_with_argmax(x, 9, 9, "VALID")

    assert_runs_outside(pool, normal(1, 9, 9, 1), op="MaxPoolWithArgmax", because="positions")
