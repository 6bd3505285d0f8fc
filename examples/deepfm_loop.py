"""DeepFM in a hand-written loop, with `@guard` in the place of `@tf.function`."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Read when TensorFlow is imported.

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from keras_xla_guard import guard

FIELDS, VALUES_PER_FIELD, WIDTH = 6, 50, 8
UNLABELLED = -1.0


class DeepFM(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        # Column 0 is the first-order weight, and the rest are the factors.
        self.table = layers.Embedding(FIELDS * VALUES_PER_FIELD, 1 + WIDTH)
        self.deep = keras.Sequential(
            [
                layers.Flatten(),
                layers.Dense(32, activation="relu"),
                layers.Dropout(0.2),
                layers.Dense(1),
            ]
        )

    def call(self, ids: tf.Tensor, training: bool = False) -> tf.Tensor:
        # Each id is looked up once, so the number of rows depends on the data.
        distinct, positions = tf.unique(tf.reshape(ids, [-1]))
        rows = tf.gather(self.table(distinct), tf.reshape(positions, [-1, FIELDS]))
        linear, factors = rows[..., 0], rows[..., 1:]
        pairs = tf.reduce_sum(factors, 1) ** 2 - tf.reduce_sum(factors**2, 1)
        deep = self.deep(factors, training=training)[:, 0]
        return tf.reduce_sum(linear, 1) + tf.reduce_sum(pairs, 1) / 2 + deep


def make_clicks(count: int = 4096) -> tf.data.Dataset:
    """Made-up impressions, a fifth of them still without a label."""
    rng = np.random.default_rng(0)
    ids = rng.integers(VALUES_PER_FIELD, size=(count, FIELDS))
    ids += np.arange(FIELDS) * VALUES_PER_FIELD
    appeal = rng.normal(size=FIELDS * VALUES_PER_FIELD)
    clicks = np.where(rng.random(count) < 0.2, UNLABELLED, appeal[ids].sum(1) > 0)
    arrays = ids.astype("int32"), clicks.astype("float32")
    return tf.data.Dataset.from_tensor_slices(arrays).batch(128)


def main() -> None:
    keras.utils.set_random_seed(0)
    data, model, optimizer = make_clicks(), DeepFM(), keras.optimizers.Adam(1e-2)
    model(tf.zeros((1, FIELDS), tf.int32))
    optimizer.build(model.trainable_variables)

    @guard(mode="xla")
    def train_step(ids: tf.Tensor, clicks: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            labelled = clicks != UNLABELLED
            logits = tf.boolean_mask(model(ids, training=True), labelled)
            labels = tf.boolean_mask(clicks, labelled)
            loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels, logits))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    for epoch in range(1, 4):
        losses = [train_step(ids, clicks) for ids, clicks in data]
        print(f"Epoch {epoch}: loss {np.mean(losses):.4f}")


if __name__ == "__main__":
    main()
