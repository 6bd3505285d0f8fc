import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, assert_compiles_whole, assert_runs_outside, normal, run_both

from keras_xla_guard import guard

pytestmark = pytest.mark.core
SEED = np.array([7, -3], np.int32)
FLOATS = [tf.float16, tf.bfloat16, tf.float32, tf.float64]


def test_uniform_draws_equal_plain_bit_for_bit():
    def draw(seed):
        stateless = [tf.random.stateless_uniform([5, 3], seed, dtype=dtype) for dtype in FLOATS]
        return stateless, [tf.random.uniform([7], dtype=dtype) for dtype in FLOATS]

    assert_compiles_whole(draw, SEED, SEED.astype("int64"), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_normal_draws_equal_plain(dtype):
    def draw(seed):
        return tf.random.stateless_normal([5, 3], seed, dtype=dtype), tf.random.normal(
            [7], dtype=dtype
        )

    tolerance = 1e-2 if dtype.size == 2 else 1e-5
    assert_compiles_whole(draw, SEED, finding="random-rewritten", rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [tf.int32, tf.int64])
def test_integer_draws_equal_plain(dtype):
    def draw(seed):
        ranged = tf.random.stateless_uniform([9], seed, -5, 1000, dtype)
        anything = tf.random.stateless_uniform([3], seed, None, None, dtype)
        return ranged, anything, tf.random.uniform([9], 2, 11, dtype)

    assert_compiles_whole(draw, SEED)


def test_generators_advance_as_they_do_plain():
    def draws(wrap):
        generator, seeds = tf.random.Generator.from_seed(1), keras.random.SeedGenerator(2)
        step = wrap(lambda: (generator.normal([4]), keras.random.uniform([4], seed=seeds)))
        return [step() for _ in range(3)], generator.state

    assert_close(draws(lambda step: guard(step, mode="strict")), draws(tf.function))


def test_streams_continue_through_loops_and_shapes():
    def walk(x):
        for _ in tf.range(3):
            x += tf.random.normal(tf.shape(x))
        return x

    run_both(walk, normal(2), normal(5), normal(0), signature=[tf.TensorSpec([None])])


def test_set_seed_rewinds_the_stream():
    tf.random.set_seed(5)
    draw = guard(lambda: tf.random.uniform([3]), mode="xla")
    first = [draw(), draw()]
    tf.random.set_seed(5)
    assert_close([draw(), draw()], first, rtol=0, atol=0)
    assert not np.array_equal(*first)


def test_other_samplers_run_outside_and_keep_their_stream():
    def draw(x):
        return tf.random.gamma(tf.shape(x), 2.0) * tf.exp(x) + tf.random.shuffle(x)

    signature = [tf.TensorSpec([None])]
    assert_runs_outside(draw, normal(4), normal(6), signature=signature, op="RandomGamma")
