"""Rounding that the model itself amplifies raises no alarm and moves no op."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_compiles_whole, ids, normal, only_function

from keras_xla_guard import guard
from keras_xla_guard._trial import narrowing


@pytest.mark.parametrize(
    "policy, batch, length", [("mixed_bfloat16", 32, 256), ("float32", 640, 64)]
)
def test_a_bias_before_batch_normalization(policy, batch, length, monkeypatch):
    monkeypatch.delattr(narrowing, "find_wrong_op")  # It would cost a second compilation.
    keras.utils.set_random_seed(0)
    stack = [keras.Input((length, 4))]
    for filters in (16, 32):
        stack += [keras.layers.Conv1D(filters, 5, padding="same", dtype=policy)]
        stack += [keras.layers.BatchNormalization(dtype=policy), keras.layers.ReLU(dtype=policy)]
    model = keras.Sequential([*stack, keras.layers.Conv1D(1, 1, activation="sigmoid")])
    model.compile(keras.optimizers.AdamW(clipnorm=1.0), "binary_crossentropy")
    x = normal(batch, length, 4)
    guard(model, mode="xla", verbose=0).train_on_batch(x, (x[..., :1] > 0).astype("float32"))
    assert not ids(model) and only_function(model).verified


def chain(x):
    for _ in tf.range(300):
        x = 3 * tf.sin(1.3 * x + 0.2) + tf.tanh(x)
    return x


@pytest.mark.core
@pytest.mark.parametrize(
    "start", [np.arange(8), np.zeros(8), normal(8)], ids=["whole", "zero", "any"]
)
def test_a_chaotic_loop(start):
    guarded = guard(chain, mode="xla", verbose=0)
    guarded(np.float32(start))
    assert not ids(guarded) and only_function(guarded).verified


@pytest.mark.core
def test_a_chaotic_loop_is_still_judged_by_its_body(miscompile):
    miscompile("Tanh", lambda op, x: op.keep(x)[0] * 1.1)
    guarded = guard(chain, mode="xla", verbose=0)
    for _ in range(2):
        guarded(normal(8))
    assert ("wrong-result", "Tanh") in {
        (each.id, each.op) for each in only_function(guarded).findings
    }


@pytest.mark.core
def test_a_scalar_of_bfloat16_is_compared():
    assert_compiles_whole(lambda x: tf.reduce_sum(x**2), tf.constant([1, 2], tf.bfloat16))


CROSS_ENTROPIES = {
    "SparseSoftmaxCrossEntropyWithLogits": tf.nn.sparse_softmax_cross_entropy_with_logits,
    "SoftmaxCrossEntropyWithLogits": lambda labels, logits: tf.nn.softmax_cross_entropy_with_logits(
        tf.one_hot(labels, logits.shape[-1]), logits
    ),
}


def step_of_a_confident_classifier(op, classes, margin):
    labels = np.arange(32) % classes
    x = np.float32(1.5 * normal(32, classes) + margin * np.eye(classes)[labels])
    kernel = tf.Variable(tf.eye(classes))

    def step(x, labels):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(CROSS_ENTROPIES[op](labels, x @ kernel))
        return loss, tape.gradient(loss, kernel)

    guarded = guard(step, mode="xla", verbose=0)
    for _ in range(3):
        guarded(x, labels)
    return guarded


@pytest.mark.parametrize("op", CROSS_ENTROPIES)
@pytest.mark.parametrize("classes, margin", [(10, 19), (300, 23)])
def test_a_loss_that_is_nearly_zero(op, classes, margin):
    guarded = step_of_a_confident_classifier(op, classes, margin)
    assert not ids(guarded) and only_function(guarded).verified


def test_a_small_loss_is_still_compared(miscompile):
    op = "SparseSoftmaxCrossEntropyWithLogits"
    miscompile(op, lambda op, *inputs: [each * 1.1 for each in op.keep(*inputs)])
    assert "wrong-result" in ids(step_of_a_confident_classifier(op, 10, margin=13))
