"""Whether the guard keeps the simulated GPU as busy as stock Keras does.

    python tests/gpu/on_gpu.py python -m benchmarks.gpu.overlap

A tiny model stands for a large one: each XLA launch holds the simulated stream for the step's
length, and the plain kernels together for about twice that. The figures show who waits for whom.
They are not times of a real card.
"""

import itertools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_xla_guard import guard

_STEPS, _EPOCHS, _PLAIN_KERNELS = 64, 5, 25


class Job(NamedTuple):
    step_ms: float
    input_ms: float
    width: int
    # Takes one batch, and gives the arguments of `fit`.
    arguments: Callable[[Any], dict[str, Any]]
    rows: int = 4


def _arrays(batch: Any) -> dict[str, Any]:
    x, y = (np.concatenate([each] * _STEPS) for each in batch)
    return {"x": x, "y": y, "batch_size": len(batch[0])}


def _dataset(batch: Any) -> dict[str, Any]:
    with tf.device("CPU:0"):
        data = tf.data.Dataset.from_tensors(batch).repeat().prefetch(2)
    return {"x": data, "steps_per_epoch": _STEPS}


def _slow_generator(batch: Any) -> dict[str, Any]:
    def batches() -> Iterator[Any]:
        for each in itertools.repeat(batch):
            time.sleep(0.008)
            yield each

    return {"x": batches(), "steps_per_epoch": _STEPS}


def _watched(batch: Any) -> dict[str, Any]:
    reader = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: logs["loss"])
    return {**_dataset(batch), "callbacks": [reader]}


JOBS = {
    "Arrays": Job(1, 0, 4, _arrays),
    "`tf.data`": Job(8, 0, 4, _dataset),
    "A slow generator": Job(8, 8, 4, _slow_generator),
    "Batches of 19 MB": Job(40, 0, 224 * 224 * 3, _dataset, rows=32),
    "A hook that reads the loss": Job(8, 0, 4, _watched),
}


def step_milliseconds(job: Job, is_guarded: bool) -> float:
    """The median of the epochs after the first."""
    first_columns = keras.layers.Lambda(lambda x: x[:, :4])
    model = keras.Sequential([keras.Input((job.width,)), first_columns, keras.layers.Dense(3)])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    if is_guarded:
        guard(model, verbose=0)
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    batch = np.ones((job.rows, job.width), "float32"), np.zeros(job.rows, "int64")
    arguments = job.arguments(batch)
    arguments["callbacks"] = [*arguments.get("callbacks", []), clock]
    model.fit(**arguments, epochs=_EPOCHS, shuffle=False, verbose=0)
    return 1000 * float(np.median(np.diff(ends))) / _STEPS


def main() -> None:
    print("Simulated, and no time of a real card:\n")
    print("| Input | Simulated step, ms | Input, ms | Stock, ms | Guard, ms | Stock over guard |")
    print("|---|---:|---:|---:|---:|---:|")
    for name, job in JOBS.items():
        os.environ["SIMULATED_XLA_LAUNCH_MS"] = str(job.step_ms)
        os.environ["SIMULATED_KERNEL_MS"] = str(2 * job.step_ms / _PLAIN_KERNELS)
        stock, guarded = step_milliseconds(job, False), step_milliseconds(job, True)
        cells = (
            job.step_ms,
            job.input_ms,
            f"{stock:.1f}",
            f"{guarded:.1f}",
            f"{stock / guarded:.2f}",
        )
        print(f"| {name} | {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
