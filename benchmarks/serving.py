"""Time an exported lookup-plus-transformer model against the guarded one and `model.export`'s."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import keras_xla_guard

_WORDS = [f"word{n}" for n in range(5000)]
_ROUNDS, _CALLS = 15, 20


def _model() -> keras.Model:
    words = keras.Input((64,), dtype="string")
    x = layers.Embedding(len(_WORDS) + 1, 64)(layers.StringLookup(vocabulary=_WORDS)(words))
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(256, "gelu")(x)))
    return keras.Model(words, layers.Dense(4)(layers.GlobalAveragePooling1D()(x)))


def _milliseconds(call: Callable[[Any], tf.Tensor], batch: tf.Tensor) -> float:
    start = time.perf_counter()
    for _ in range(_CALLS):
        call(batch).numpy()
    return (time.perf_counter() - start) / _CALLS * 1000


def main() -> None:
    model, batch = _model(), tf.constant(np.random.default_rng(0).choice(_WORDS, (32, 64)))
    with tempfile.TemporaryDirectory() as stock, tempfile.TemporaryDirectory() as ours:
        model.export(stock)
        keras_xla_guard.export(model, ours, batch, verbose=0)
        loaded = {
            "`model.export`": tf.saved_model.load(stock),
            "`export`": tf.saved_model.load(ours),
        }
    calls = {name: each.serve for name, each in loaded.items()}
    calls["Guarded"] = keras_xla_guard.guard(lambda x: model(x), mode="xla", verbose=0)
    # The first round warms them up.
    _, *rounds = ([_milliseconds(c, batch) for c in calls.values()] for _ in range(_ROUNDS + 1))
    medians = [statistics.median(each) for each in zip(*rounds, strict=True)]
    print("| Form | A call | Of the guarded model's |\n|---|---:|---:|")
    for name, median in zip(calls, medians, strict=True):
        print(f"| {name} | {median:.2f} ms | {median / medians[-1]:.2f} |")


if __name__ == "__main__":
    main()
