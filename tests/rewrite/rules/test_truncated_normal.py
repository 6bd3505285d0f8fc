import numpy as np
import tensorflow as tf
from support import assert_compiles_whole, assert_runs_outside


def test_the_plain_kernels_numbers():
    def variants(seed, counter):
        state = {"key": counter[1:], "counter": counter, "alg": 1}
        return [
            tf.random.truncated_normal([37, 27], seed=3),
            tf.raw_ops.StatelessTruncatedNormal(shape=[201], seed=seed, dtype=tf.float64),
            tf.raw_ops.StatelessTruncatedNormalV2(shape=[50], dtype=tf.float16, **state),
        ]

    # The counter carries into its upper half during the draw.
    call = np.int32([4, -2]), np.uint64([2**64 - 700, 2**40 + 5])
    assert_compiles_whole(variants, call, finding="random-rewritten")


def test_a_large_draw_declines():
    def draw(seed):
        return tf.random.stateless_truncated_normal([2**20 + 1], seed)[-5:]

    assert_runs_outside(
        draw, np.int32([1, 2]), op="StatelessTruncatedNormalV2", because="more than"
    )
