"""The shortest step that this machine's matrix rate and memory bandwidth would allow.

It counts the matrix products and convolutions of one eager step, and one read and one write of each
weight and moment. All other work is left out, so no real step reaches it.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks import workloads
from benchmarks.catalogue import LENGTHS, Workload
from keras_xla_guard._compat.tf_internals import watching_new_ops

_SIDE, _STREAMED_FLOATS, _TRIES = 1024, 1 << 25, 10


def least_seconds(workload: Workload) -> float:
    job = getattr(workloads, workload.builder)(np.random.default_rng(0))
    model, counts = job.model, list[int]()
    model.compile("adam", job.loss, run_eagerly=True)

    def count(op: str, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any) -> None:
        if tf.executing_eagerly():
            named = dict(zip(attrs[::2], attrs[1::2], strict=True)) if attrs else {}
            counts.append(_multiplications(tf.compat.as_str(op), inputs, named, outputs))

    batches = list(job.data.take(len(LENGTHS)))
    with watching_new_ops(count):
        for inputs, targets in batches:
            if workload.call == "fit":
                model.train_on_batch(inputs, targets)
            else:
                model.predict_on_batch(inputs)
    state = model.trainable_variables + model.optimizer.variables if workload.call == "fit" else []
    floats = sum(math.prod(each.shape) for each in state)
    return max(sum(counts) / len(LENGTHS) * _per_multiplication(), floats * _per_updated_float())


def _multiplications(op: str, inputs: Any, attrs: dict[str, Any], outputs: Any) -> int:
    def size(tensor: tf.Tensor) -> int:
        return math.prod(tensor.shape)

    if "MatMul" in op:
        is_transposed = attrs.get("transpose_a") or attrs.get("adj_x")
        return size(outputs[0]) * inputs[0].shape[-2 if is_transposed else -1]
    if op == "Einsum":
        terms = tf.compat.as_str(attrs["equation"]).partition("->")[0].split(",")
        pairs = (zip(term, x.shape, strict=False) for term, x in zip(terms, inputs, strict=True))
        return math.prod(dict(pair for each in pairs for pair in each).values())
    if "Conv" in op:
        kernel = outputs[0] if op.endswith("Filter") else inputs[1]
        result = inputs[2] if "Backprop" in op else outputs[0]
        return size(kernel) * math.prod(result.shape[:-1])
    return 0


def _per_multiplication() -> float:
    matrix = keras.random.normal((_SIDE, _SIDE))
    return _best_time(lambda: matrix @ matrix) / _SIDE**3


def _per_updated_float() -> float:
    stream = tf.Variable(tf.ones([_STREAMED_FLOATS]))

    @tf.function(jit_compile=True)
    def halve() -> None:
        stream.assign(stream / 2)

    return _best_time(halve) / _STREAMED_FLOATS


def _best_time(run: Callable[[], Any]) -> float:
    times = []
    for _ in range(_TRIES):
        start = time.perf_counter()
        run()
        tf.test.experimental.sync_devices()
        times.append(time.perf_counter() - start)
    return min(times)
