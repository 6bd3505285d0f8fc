"""The simulator's cuDNN and NCCL, without the guard, against TensorFlow's other ways."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gpu import simulated_gpu
from support import assert_close, normal

pytestmark = pytest.mark.gpu

X = tf.constant(normal(4, 5, 3))
MASK = tf.sequence_mask([5, 1, 3, 4])


def with_gradients(layer, mask, x=X):
    """The outputs of `layer`, from a state that is not zero, and all its gradients."""
    count = 2 if "LSTM" in type(layer).__name__ else 1
    states = [tf.constant(normal(4, 6, seed=seed)) for seed in range(count)]

    def step():
        with tf.GradientTape() as tape:
            tape.watch([x, states])
            outputs = layer(x, mask=mask, initial_state=states)
            loss = sum(tf.reduce_sum(tf.sin(each)) for each in outputs)
        return outputs, tape.gradient(loss, [x, states, layer.trainable_weights])

    return tf.function(step, autograph=False)


def options(backwards):
    return {
        "return_sequences": True,
        "return_state": True,
        "zero_output_for_mask": True,
        "go_backwards": backwards,
        "bias_initializer": "random_normal",
    }


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize(("mask", "backwards"), [(None, False), (MASK, True)])
def test_keras_3_gets_the_same_from_cudnn_as_from_its_loop(kind, mask, backwards):
    layer = getattr(keras.layers, kind)(6, **options(backwards))
    layer.build(X.shape)
    step = with_gradients(layer, mask)
    assert simulated_gpu.cudnn_calls(step) == 2
    layer.use_cudnn = False
    loop = with_gradients(layer, mask)
    assert simulated_gpu.cudnn_calls(loop) == 0
    assert_close(step(), loop(), atol=1e-5)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize(("mask", "time_major"), [(None, True), (MASK, False)])
def test_grappler_swaps_cudnn_in_for_keras_2(kind, mask, time_major):
    layers = pytest.importorskip("tf_keras").layers
    layer = getattr(layers, kind)(6, time_major=time_major, **options(False))
    x = tf.transpose(X, [1, 0, 2]) if time_major else X
    layer.build(x.shape)
    step = with_gradients(layer, mask, x)
    assert simulated_gpu.cudnn_calls(step) == 2
    layer._could_use_gpu_kernel = False
    loop = with_gradients(layer, mask, x)
    assert simulated_gpu.cudnn_calls(loop) == 0
    assert_close(step(), loop(), atol=1e-5)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_first_version_of_the_op_runs_whole_sequences(dtype):
    x, state, params = (
        tf.constant(normal(*shape, dtype=dtype) / 2) for shape in [(5, 4, 3), (1, 4, 2), (56,)]
    )
    inputs = {"input": x, "input_h": state, "input_c": state, "params": params}

    def run(op, **more):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = op(**inputs, **more)[:3]
        return outputs, tape.gradient(outputs, inputs)

    assert_close(run(tf.raw_ops.CudnnRNN), run(tf.raw_ops.CudnnRNNV3, sequence_lengths=[5] * 4))


def fitted(strategy):
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse", jit_compile=False)
    ran = simulated_gpu.placements(
        lambda: model.fit(normal(16, 3), normal(16, 1), 4, shuffle=False, verbose=0)
    )
    return model.get_weights(), ran


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize(
    ("reducer", "op"),
    [(lambda: None, "CollectiveReduceV2"), (tf.distribute.NcclAllReduce, "NcclAllReduce")],
)
def test_two_devices_train_as_one_does(reducer, op):
    weights, ran = fitted(simulated_gpu.mirrored(cross_device_ops=reducer()))
    assert {(op, "GPU:0"), (op, "GPU:1")} <= ran
    assert_close(weights, fitted(tf.distribute.get_strategy())[0])


@pytest.mark.gpu(count=2)
def test_replicas_gather_in_their_order():
    def step():
        replica = tf.distribute.get_replica_context()
        own = tf.cast(replica.replica_id_in_sync_group, tf.float32) + tf.constant([0.0, 0.5])
        return replica.all_gather(own, axis=0), replica.all_reduce("mean", own)

    strategy = simulated_gpu.mirrored()
    results = tf.function(lambda: strategy.run(step), autograph=False)()
    for gathered, mean in strategy.experimental_local_results(results):
        np.testing.assert_array_equal(gathered, [0, 0.5, 1, 1.5])
        np.testing.assert_array_equal(mean, [0.5, 1])
