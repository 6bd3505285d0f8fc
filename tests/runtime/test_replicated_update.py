"""Which ops of a worker's step stay in plain kernels. These steps are only traced."""

import pytest
import tensorflow as tf

from keras_xla_guard._diagnose.replicated import replicated_update
from keras_xla_guard._trace.importer import import_graph


def all_reduce(value):
    return tf.raw_ops.CollectiveReduceV2(
        input=value,
        group_size=2,
        group_key=1,
        instance_key=1,
        ordering_token=[],
        merge_op="Add",
        final_op="Id",
    )


def once(step):
    step()


def in_a_loop(step):
    tf.while_loop(lambda i: i < 3, lambda i: (step(), i + 1)[1], [tf.constant(0)])


@pytest.mark.parametrize("repeat", [once, in_a_loop])
def test_all_but_the_workers_own_pass_stays_plain(repeat):
    weights, average = tf.Variable(tf.ones(4)), tf.Variable(tf.ones(4))

    def function(batch, rate, mask):
        scale, shared = tf.exp(rate), tf.sigmoid(mask)

        def step():
            gradient = all_reduce(tf.sin(tf.tanh(batch * weights) * scale))
            change = tf.atan(gradient) / scale * shared
            tf.cond(
                tf.asinh(gradient[0]) < 9,
                lambda: weights.assign_sub(tf.sinh(change)),
                lambda: tf.identity(weights),
            )
            average.assign(tf.cos(average) + weights)

        repeat(step)
        return tf.math.erf(batch)

    vector, scalar = tf.TensorSpec([4]), tf.TensorSpec([])
    traced = tf.function(function, autograph=False).get_concrete_function(vector, scalar, vector)
    plain = {node.op for node in replicated_update(import_graph(traced.graph))}
    assert plain >= {"Exp", "Sigmoid", "Atan", "Asinh", "Sinh", "Cos", "AssignSubVariableOp"}
    assert plain.isdisjoint({"Sin", "Tanh", "Erf"})
