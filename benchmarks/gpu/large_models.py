"""Models of the sizes that people train on a GPU, which the two-core benchmark's are not."""

from __future__ import annotations

import keras
import tensorflow as tf
from keras import layers

from benchmarks.workloads import Job, Rng

_CLASSES = "sparse_categorical_crossentropy"


def resnet_stem(rng: Rng) -> Job:
    """The stem of ResNet-50, and its first block."""
    batch = 32
    whole = keras.applications.ResNet50(weights=None, include_top=False, input_shape=(224, 224, 3))
    pooled = layers.GlobalAveragePooling2D()(whole.get_layer("conv2_block1_out").output)
    model = keras.Model(whole.input, layers.Dense(1000, activation="softmax")(pooled))
    images = rng.random((batch, 224, 224, 3), "float32")
    return Job(model, _one_batch(images, rng.integers(1000, size=batch, dtype="int32")), _CLASSES)


def bert_layer(rng: Rng, policy: str = "float32") -> Job:
    """One layer of BERT-base's size. Under `mixed_float16`, Keras scales the loss."""
    batch, length, width, vocabulary = 32, 256, 768, 30_000
    keras.config.set_dtype_policy(policy)
    tokens = keras.Input((length,), dtype="int32")
    x = layers.Embedding(vocabulary, width)(tokens)
    attended = layers.MultiHeadAttention(num_heads=12, key_dim=64, dropout=0.1)(x, x)
    x = layers.LayerNormalization()(x + layers.Dropout(0.1)(attended))
    mixed = layers.Dense(width)(layers.Dense(4 * width, activation="gelu")(x))
    x = layers.LayerNormalization()(x + layers.Dropout(0.1)(mixed))
    pooled = layers.GlobalAveragePooling1D()(x)
    model = keras.Model(tokens, layers.Dense(4, activation="softmax", dtype="float32")(pooled))
    keras.config.set_dtype_policy("float32")
    ids = rng.integers(vocabulary, size=(batch, length), dtype="int32")
    data = _one_batch(ids, rng.integers(4, size=batch, dtype="int32"))
    return Job(model, data, _CLASSES, learning_rate=2e-5)


def large_embedding(rng: Rng) -> Job:
    """A table of a million rows, of which SGD updates only those that the batch has read."""
    batch, fields, rows = 512, 26, 1_000_000
    ids = keras.Input((fields,), dtype="int32")
    mean = layers.GlobalAveragePooling1D()(layers.Embedding(rows, 64)(ids))
    model = keras.Model(ids, layers.Dense(4, activation="softmax")(mean))
    inputs = rng.integers(rows, size=(batch, fields), dtype="int32")
    data = _one_batch(inputs, rng.integers(4, size=batch, dtype="int32"))
    return Job(model, data, _CLASSES, optimizer="sgd")


def _one_batch(*parts: object) -> tf.data.Dataset:
    return tf.data.Dataset.from_tensors(parts)
