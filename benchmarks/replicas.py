"""Measures how planning time grows with the number of replicas, on logical CPUs."""

from __future__ import annotations

import argparse
import gc
import time
from typing import Any

import keras
import tensorflow as tf

from benchmarks import planning

_SHAPE = (4, 16)
_LAYERS = 8
_REPEATS = 3


def traced_step(replicas: int) -> tuple[Any, keras.Model]:
    """Also returns the model, because a trace does not keep its variables alive."""
    strategy = tf.distribute.MirroredStrategy([f"CPU:{index}" for index in range(replicas)])
    with strategy.scope():
        stack = [keras.layers.Dense(_SHAPE[1], "tanh") for _ in range(_LAYERS)]
        model = keras.Sequential([keras.Input(_SHAPE[1:]), *stack])
        model.compile("adam", "mse", jit_compile=False)
        model.optimizer.build(model.trainable_variables)

    @tf.function(input_signature=[tf.TensorSpec(_SHAPE)], autograph=False)
    def step(x: tf.Tensor) -> Any:
        return strategy.experimental_local_results(strategy.run(model.train_step, ((x, x),)))

    return step, model


def row(replicas: int) -> str:
    step, _model = traced_step(replicas)
    start = time.process_time()
    concrete = step.get_concrete_function()
    tracing, seconds = time.process_time() - start, []
    # The first plan of a process also reads the kernel registry and fills caches.
    for _ in range(_REPEATS):
        gc.collect()
        start = time.process_time()
        executable = planning.plan(concrete, tf.zeros(_SHAPE))
        seconds.append(time.process_time() - start)
    ops, regions = planning.count_ops(concrete), len(executable.regions)
    return f"| {replicas} | {ops:,} | {regions} | {tracing:.2f} | {min(seconds):.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replicas", description=__doc__)
    parser.add_argument("--replicas", type=int, nargs="+", default=[1, 2, 4, 8])
    counts = parser.parse_args().replicas
    if min(counts) < 1:
        parser.error("--replicas must be at least 1")
    tf.config.set_visible_devices([], "GPU")
    parts = [tf.config.LogicalDeviceConfiguration()] * max(counts)
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
    gc.freeze()
    print(f"TensorFlow {tf.__version__}, Keras {keras.__version__}. Seconds of CPU.\n")
    print("| Replicas | Ops | Regions | TensorFlow's tracing | Planning |")
    print("|---:|---:|---:|---:|---:|")
    for replicas in counts:
        print(row(replicas), flush=True)


if __name__ == "__main__":
    main()
