import numpy as np
import pytest
import tensorflow as tf
from support import assert_compiles_whole, assert_runs_outside, normal, run_both, with_gradient

pytestmark = pytest.mark.core

KERNEL = normal(3, 4, seed=1)
MASKS = [np.array(mask, bool) for mask in ([1, 0, 1, 1, 0], [0, 0, 0, 1, 0], [1] * 5, [0] * 5)]
USES = {
    "sum": lambda rows: tf.reduce_sum(tf.square(rows)),
    "mean": lambda rows: tf.reduce_mean(tf.exp(rows)),
    "mean of columns": lambda rows: tf.reduce_mean(rows, 0),
    "dense": lambda rows: tf.reduce_mean(tf.nn.relu(tf.nn.bias_add(rows @ KERNEL, KERNEL[0]))),
    "centred": lambda rows: tf.reduce_sum(tf.square(rows - tf.reduce_mean(rows, 0, keepdims=True))),
    "softmax": lambda rows: tf.reduce_sum(tf.nn.softmax(rows)[:, 0]),
    "flattened": lambda rows: tf.reduce_mean(tf.reshape(rows, [-1]) * 2),
    "by count": lambda rows: tf.reduce_sum(rows) / tf.cast(tf.shape(rows)[0] + 1, tf.float32),
    "dropout": lambda rows: tf.reduce_sum(tf.nn.dropout(rows, 0.5, seed=1)),
    "gram": lambda rows: tf.matmul(rows, rows, transpose_a=True),
    "joined": lambda rows: tf.reduce_mean(tf.concat([rows, rows * 2], 1) ** 2),
}


@pytest.mark.parametrize("use", USES)
def test_padding_never_reaches_a_result(use):
    calls = [(np.where(mask[:, None], normal(5, 3), np.float32("nan")), mask) for mask in MASKS]
    function = with_gradient(lambda x, mask: USES[use](tf.boolean_mask(x, mask)))
    assert_compiles_whole(function, *calls, finding="mask-padded")


@pytest.mark.parametrize("use", [lambda y: y[-1], lambda y: tf.roll(y, 1, 0), tf.sort, tf.identity])
def test_other_uses_run_outside(use):
    calls = [(normal(5), mask) for mask in MASKS[:3]]
    assert_runs_outside(lambda x, mask: use(tf.boolean_mask(x, mask)) * 2, *calls, op="Where")


def test_an_op_that_does_not_broadcast_refuses_an_empty_selection():
    def total(x):
        return tf.reduce_sum(tf.add_n([tf.boolean_mask(x, x[:, 0] > 0), tf.tanh(x)]))

    guarded = run_both(total, tf.ones([1, 3]))
    with pytest.raises(tf.errors.InvalidArgumentError):
        guarded(-tf.ones([1, 3]))
