"""Whole jobs, as a user would write them. Changing a size makes earlier results incomparable.

python -m benchmarks.job_scripts NAME CONTENDER runs one, and prints when it began.
"""

from __future__ import annotations

import dataclasses
import importlib
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from benchmarks import ordinary_scripts, workloads
from benchmarks.job_catalogue import JOBS


@dataclasses.dataclass(frozen=True)
class Switches:
    # Adds the guard's line, or does nothing.
    wrap: Callable[[Any], Any]
    jit_compile: bool

    def compiled(self, job: workloads.Job, learning_rate: float | None = None) -> keras.Model:
        optimizer = keras.optimizers.Adam(learning_rate or job.learning_rate)
        job.model.compile(
            optimizer, job.loss, metrics=list(job.metrics), jit_compile=self.jit_compile
        )
        return self.wrap(job.model)


def _fit(model: keras.Model, data: tf.data.Dataset, steps: int, **options: Any) -> None:
    model.fit(data.cache().repeat(), steps_per_epoch=steps, shuffle=False, verbose=0, **options)


def _folds(
    switches: Switches, build: Callable[[Any], workloads.Job], count: int, steps: int
) -> None:
    for fold in range(count):
        keras.backend.clear_session()
        keras.utils.set_random_seed(fold)
        job = build(np.random.default_rng(fold))
        _fit(switches.compiled(job), job.data, steps)


def train_on_batch(switches: Switches) -> None:
    job = workloads.text_transformer(np.random.default_rng(0))
    model, batch = switches.compiled(job), next(iter(job.data))
    for _ in range(40):
        model.train_on_batch(*batch)


def many_lengths(switches: Switches) -> None:
    rng = np.random.default_rng(0)
    job = workloads.changing_lengths(rng)
    tokens, labels = rng.integers(10_000, size=(8, 64)), rng.integers(4, size=8)
    lengths = tf.data.Dataset.from_tensor_slices(rng.integers(9, 65, size=1200))
    data = lengths.map(lambda n: (tf.constant(tokens, tf.int32)[:, :n], labels))
    switches.compiled(job).fit(data, shuffle=False, verbose=0)


def cnn_folds(switches: Switches) -> None:
    _folds(switches, workloads.cnn, 5, 400)


def transformer_folds(switches: Switches) -> None:
    _folds(switches, workloads.text_transformer, 5, 320)


def one_transformer(switches: Switches) -> None:
    _folds(switches, workloads.text_transformer, 1, 320)


def ten_minutes(switches: Switches) -> None:
    job = workloads.text_transformer(np.random.default_rng(0))
    _fit(switches.compiled(job), job.data, 1000, epochs=10)


def _unet(rng: np.random.Generator) -> workloads.Job:
    images, skips = keras.Input((48, 48, 3)), []
    x = images
    for width in (16, 32):
        skips.append(layers.Conv2D(width, 3, padding="same", activation="relu")(x))
        x = layers.MaxPooling2D()(skips[-1])
    x = layers.Conv2D(64, 3, padding="same", activation="relu")(x)
    for skip in reversed(skips):
        x = layers.Concatenate()([layers.UpSampling2D()(x), skip])
        x = layers.Conv2D(skip.shape[-1], 3, padding="same", activation="relu")(x)
    model = keras.Model(images, layers.Conv2D(1, 1, activation="sigmoid")(x))
    x = rng.random((128, 48, 48, 3), dtype="float32")
    data = tf.data.Dataset.from_tensor_slices((x, np.float32(x[..., :1] > 0.5))).batch(8)
    return workloads.Job(model, data, "binary_crossentropy")


def deterministic_unet_folds(switches: Switches) -> None:
    tf.config.experimental.enable_op_determinism()
    _folds(switches, _unet, 3, 120)


def minilm(switches: Switches) -> None:
    job = workloads.pretrained_minilm(np.random.default_rng(0))
    _fit(switches.compiled(job), job.data, 40)


def sparse_updates(switches: Switches) -> None:
    table = tf.Variable(tf.ones([2_000_000, 32]))

    @tf.function(jit_compile=switches.jit_compile)
    def step(ids: tf.Tensor) -> tf.Tensor:
        rows = tf.gather(table, ids)
        table.scatter_sub(tf.IndexedSlices(0.01 * tf.tanh(rows @ tf.ones([32, 32])), ids))
        return tf.reduce_mean(rows**2)

    step = switches.wrap(step)
    for start in range(100):
        step(tf.range(start * 256, (start + 1) * 256))


def nuts(switches: Switches) -> None:
    tfp = importlib.import_module("tensorflow_probability")
    target = tfp.distributions.MultivariateNormalDiag(tf.zeros(10), tf.range(1.0, 11.0))

    @tf.function(jit_compile=True, autograph=False)
    def sample(seed: tf.Tensor) -> tf.Tensor:
        kernel = tfp.mcmc.NoUTurnSampler(target.log_prob, step_size=0.5)
        return tfp.mcmc.sample_chain(500, tf.ones([4, 10]), kernel=kernel, trace_fn=None, seed=seed)

    sample = switches.wrap(sample)
    for call in range(20):
        sample(tf.constant([call, 0]))


def stopped_early(switches: Switches) -> None:
    job = workloads.text_transformer(np.random.default_rng(0))
    stop = keras.callbacks.EarlyStopping("loss", min_delta=10, patience=2)
    _fit(switches.compiled(job), job.data, 16, epochs=1000, callbacks=[stop])


def tuner_search(switches: Switches) -> None:
    rng = np.random.default_rng(0)
    for _ in range(12):
        keras.backend.clear_session()
        width, dropout = int(rng.choice([128, 256, 512])), float(rng.choice([0.1, 0.2, 0.3]))
        job = workloads.dense_classifier(rng, 256, 100, (width,) * 3, dropout)
        _fit(switches.compiled(job, 10 ** rng.uniform(-4, -2)), job.data, 100, epochs=5)


def main(name: str, contender: str, cache: str = "") -> None:
    (job,) = (each for each in JOBS if each.name == name)
    start, wrap = time.time(), lambda target: target
    if contender == "guard":
        import keras_xla_guard

        wrap = keras_xla_guard.guard
        if cache:
            keras_xla_guard.enable_cache(cache)
    if hasattr(ordinary_scripts, job.script):
        getattr(ordinary_scripts, job.script)(wrap)
    else:
        globals()[job.script](Switches(wrap, jit_compile=contender == "stock-xla"))
    print(json.dumps({"start": start}))


if __name__ == "__main__":
    main(*sys.argv[1:])
