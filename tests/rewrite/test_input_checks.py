"""Bad input raises what plain raises, moves no weight, and costs no extra region."""

import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, only_function

from keras_xla_guard import guard

pytestmark = pytest.mark.core
TABLE = tf.constant([1.0, 2.0, 3.0])


def asserted(x):
    with tf.control_dependencies([tf.debugging.assert_less(x, 3, message="too large")]):
        return tf.identity(x)


def in_a_loop(x):
    total = 0.0
    for index in tf.range(2):
        total += tf.gather(TABLE, x[index])
    return total


def in_a_loops_condition(x):
    index = 0
    while tf.gather(TABLE, index) < 1.5 + tf.cast(x[1], tf.float32) / 2:
        index += 1
    return index


def in_a_tensor_array(x):
    return tf.TensorArray(tf.float32, 3).unstack(TABLE).read(x[1])


CHECKED = {
    "assertion": asserted,
    "check_numerics": lambda x: tf.debugging.check_numerics(1 / tf.cast(x - 7, tf.float32), "bad"),
    "gather": lambda x: tf.gather(TABLE, x),
    "negative gather": lambda x: tf.gather(TABLE, 2 - x),
    "gather_nd": lambda x: tf.gather_nd(TABLE, x[:, None]),
    "scatter": lambda x: tf.tensor_scatter_nd_add(TABLE, x[:, None], [1.0, 1.0]),
    "segments": lambda x: tf.math.unsorted_segment_sum(TABLE[:2], x, 3),
    "label": lambda x: tf.nn.sparse_softmax_cross_entropy_with_logits(x, tf.stack([TABLE] * 2)),
    "division": lambda x: 3 // (x - 7),
    "index": lambda x: TABLE[x[1]],
    "slice": lambda x: tf.slice(TABLE, x[1:], [1]),
    "lengths": lambda x: tf.reverse_sequence(tf.stack([TABLE] * 2), x, 1, 0),
    "loop": in_a_loop,
    "condition": in_a_loops_condition,
    "branch": lambda x: tf.cond(x[1] > 5, lambda: tf.gather(TABLE, x), lambda: TABLE[:2]),
    "tensor array": in_a_tensor_array,
}


@pytest.mark.parametrize("name", CHECKED)
@pytest.mark.parametrize("batches", [[2, 7, 1], [7, 2, 7, 1]], ids=["late", "first"])
@pytest.mark.on_the_cpu
def test_a_check_still_raises(name, batches):
    def run(wrap):
        weight, outcomes = tf.Variable(1.0), []
        step = wrap(
            lambda x: weight.assign_add(tf.reduce_sum(tf.cast(CHECKED[name](x), "float32")))
        )
        for last in batches:
            try:
                step(tf.constant([0, last]))
            except tf.errors.InvalidArgumentError as error:
                outcomes.append(error.message)
            else:
                outcomes.append(None)
            outcomes.append(weight.numpy())
        return step, outcomes[0::2], outcomes[1::2]

    _, plain_errors, plain_weights = run(tf.function)
    step, errors, weights = run(lambda step: guard(step, mode="strict"))
    assert [bool(e) for e in errors] == [bool(e) for e in plain_errors] == [b == 7 for b in batches]
    assert_close(weights, plain_weights)
    for ours, theirs in zip(filter(None, errors), filter(None, plain_errors), strict=True):
        cause = theirs.partition("\t [[")[0].strip().splitlines()[-1]
        assert cause[-25:] in ours and "XLA is not the cause" in ours
    assert only_function(step).regions == 1 and only_function(step).verified


@pytest.mark.parametrize(
    "bad",
    [
        lambda x, n: tf.gather(x, tf.range(n) + 1),
        lambda x, n: tf.gather(x, [0, 1, 3]),
        lambda x, n: x + tf.cast(n // (n - 3), x.dtype),
        lambda x, n: tf.tensor_scatter_nd_add(x, [[n]], [1.0]),
        lambda x, n: x + x[n],
    ],
)
@pytest.mark.on_the_cpu
def test_a_check_on_shapes_raises_in_a_branch_first_taken_later(bad):
    def step(x, flag):
        return tf.cond(flag, lambda: bad(x, tf.shape(x)[0]), lambda: x)

    guarded = guard(
        step, mode="xla", input_signature=[tf.TensorSpec([None]), tf.TensorSpec([], bool)]
    )
    assert_close(guarded(TABLE, False), TABLE)
    with pytest.raises(tf.errors.InvalidArgumentError):
        guarded(TABLE, True)


def test_a_check_on_shapes_raises_for_a_new_shape():
    def add(x, y):
        tf.debugging.assert_equal(tf.shape(x), tf.shape(y))
        return x + y

    guarded = guard(add, mode="xla", input_signature=[tf.TensorSpec([None])] * 2)
    assert_close(guarded(np.ones(2, "f"), np.ones(2, "f")), np.float32([2, 2]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="x == y"):
        guarded(np.ones(2, "f"), np.ones(1, "f"))
