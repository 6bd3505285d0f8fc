"""Machine code that was made for one region never gives another region wrong results."""

import numpy as np
import pytest
import tensorflow as tf
from support import normal

from keras_xla_guard import guard, report

X = normal(8, 4)


def in_xla(function):
    return guard(tf.function(function), mode="xla", verbose=0)


def looping(x, factor):
    return tf.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, tf.sin(x) * factor), (0, x))[1]


@pytest.mark.core
@pytest.mark.parametrize(
    ("function", "first", "second"),
    [
        (lambda x, rate: tf.sin(x) * rate, 0.5, 0.25),
        (lambda x, table: tf.sin(x) @ table, normal(4, 300), normal(4, 300) + 1),
        (lambda x, alpha: tf.nn.leaky_relu(tf.sin(x), alpha), 0.1, 0.3),
        (lambda x, order: tf.subtract(*[tf.sin(x), tf.cos(x)][::order]), 1, -1),
        (lambda x, order: [tf.sin(x), tf.cos(x)][::order], 1, -1),
        (lambda x, seed: x + tf.random.stateless_normal(x.shape, [seed, 0]), 1, 2),
        (looping, 0.5, 0.25),
    ],
    ids="rate constant attribute operands results seed loop-body".split(),
)
def test_a_small_difference_gives_its_own_results(function, first, second):
    for variant in (first, second):
        step = in_xla(lambda x: function(x, variant))  # noqa: B023
        expected = function(tf.constant(X), variant)
        np.testing.assert_allclose(step(tf.constant(X)), expected, rtol=1e-4, atol=1e-5)
        assert report(step).functions[0].regions == 1


def test_reused_code_still_holds_back_a_bad_batch():
    def look_up(ids):
        return tf.sin(tf.gather(tf.range(5.0), ids))

    for _ in range(2):
        step = in_xla(look_up)
        np.testing.assert_allclose(step(tf.constant([1, 4])), np.sin([1, 4]), rtol=1e-6)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"not in \[0, 5\)"):
        step(tf.constant([1, 5]))
