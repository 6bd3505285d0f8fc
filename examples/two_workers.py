"""Trains one model on two worker processes of this machine: `python examples/two_workers.py`.

On a real cluster, run it on each machine with that machine's TF_CONFIG.
"""

from __future__ import annotations

import argparse
import json
import os
import socket
import subprocess
import sys
import time

BATCH, EPOCHS = 64, 3


def train() -> None:
    # Imported here, as the launcher needs none of them.
    import keras
    import numpy as np
    import tensorflow as tf

    from keras_xla_guard import guard

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    keras.utils.set_random_seed(0)
    with strategy.scope():
        layers = keras.layers
        model = keras.Sequential([keras.Input((8,)), layers.Dense(32, "tanh"), layers.Dense(1)])
        optimizer = keras.optimizers.Adam(0.01)
        optimizer.build(model.trainable_variables)

    def replica_step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(model(x, training=True) - y)) / BATCH
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    @guard(mode="xla")  # In place of @tf.function.
    def train_step(batch: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        return strategy.reduce("SUM", strategy.run(replica_step, batch), axis=None)

    x = np.random.default_rng(0).normal(size=(2048, 8)).astype("float32")
    data = tf.data.Dataset.from_tensor_slices((x, x[:, :1] - x[:, 1:2])).batch(BATCH)
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    batches = strategy.experimental_distribute_dataset(data.with_options(options))
    for _ in range(EPOCHS):
        loss = np.mean([train_step(batch) for batch in batches])
    total = sum(float(weight.sum()) for weight in model.get_weights())
    index = strategy.cluster_resolver.task_id
    # One write, newline included, so that the two workers' lines cannot run together.
    print(f"Worker {index}: loss {loss:.4f}, weights sum to {total:.8f}\n", end="", flush=True)


def free_addresses() -> list[str]:
    with socket.socket() as first, socket.socket() as second:
        for each in (first, second):
            each.bind(("localhost", 0))
        return [f"localhost:{each.getsockname()[1]}" for each in (first, second)]


def launch(timeout: float) -> None:
    cluster = {"worker": free_addresses()}
    workers: list[subprocess.Popen[bytes]] = []
    deadline = time.monotonic() + timeout
    try:
        for index in range(2):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            # Two processes cannot both take all of a GPU, and gRPC would obey a proxy setting.
            local = {"TF_CONFIG": config, "CUDA_VISIBLE_DEVICES": "", "no_proxy": "localhost"}
            workers.append(subprocess.Popen([sys.executable, __file__], env=os.environ | local))
        while (codes := [worker.poll() for worker in workers]) != [0, 0]:
            # A worker whose peer is gone would wait for it.
            if any(codes) or time.monotonic() > deadline:
                sys.exit("A worker failed." if any(codes) else "The workers took too long.")
            time.sleep(0.1)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timeout", type=float, default=600, help="seconds to allow the workers")
    arguments = parser.parse_args()
    if "TF_CONFIG" in os.environ:
        train()
    else:
        launch(arguments.timeout)
