"""Models that keep a GPU busy, which the two-core benchmark's do not."""

from __future__ import annotations

import keras
import tensorflow as tf
from keras import layers

from benchmarks.workloads import Job, Rng

_CLASSES = "sparse_categorical_crossentropy"


def resnet50(rng: Rng) -> Job:
    batch = 64
    images = rng.random((batch, 224, 224, 3), "float32")
    data = tf.data.Dataset.from_tensors((images, rng.integers(1000, size=batch, dtype="int32")))
    return Job(keras.applications.ResNet50(weights=None), data, _CLASSES)


def transformer(rng: Rng, policy: str = "float32") -> Job:
    """Six layers of BERT-base's size."""
    batch, length, width, vocabulary = 32, 256, 768, 30_000
    keras.config.set_dtype_policy(policy)
    tokens = keras.Input((length,), dtype="int32")
    x = layers.Embedding(vocabulary, width)(tokens)
    for _ in range(6):
        attended = layers.MultiHeadAttention(num_heads=12, key_dim=64, dropout=0.1)(x, x)
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(attended))
        mixed = layers.Dense(width)(layers.Dense(4 * width, activation="gelu")(x))
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(mixed))
    pooled = layers.GlobalAveragePooling1D()(x)
    model = keras.Model(tokens, layers.Dense(4, activation="softmax", dtype="float32")(pooled))
    keras.config.set_dtype_policy("float32")
    ids = rng.integers(vocabulary, size=(batch, length), dtype="int32")
    data = tf.data.Dataset.from_tensors((ids, rng.integers(4, size=batch, dtype="int32")))
    return Job(model, data, _CLASSES, learning_rate=2e-5)
