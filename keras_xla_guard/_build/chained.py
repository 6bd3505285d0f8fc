"""Runs a block of steps on a GPU, and waits for it only at the block's end.

Each step takes the flag of the one before. Once that is down it stays down, and no step writes.
"""

from __future__ import annotations

import time
from collections.abc import MutableSequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xla_guard._build.executable import Executable
from keras_xla_guard._build.merged import Block, MergedSteps, Tensors

# The progress bar waits for the end of a block. A busy GPU holds launches up, so this bounds both.
_MOST_SECONDS = 0.25


def chained_steps(executable: Executable, size: int) -> MergedSteps:
    """For a program that is `chained`, and whose results have fixed shapes."""
    step, first = executable.program.chained, next(iter(executable.regions.values()))
    assert step is not None
    device = first.plan.colour.device

    def run(block: Block, captures: Tensors, results: MutableSequence[Any]) -> None:
        if block.loss is not None and executable.policy.infinities:
            return  # An infinite loss has to stop the job, and might leave the flag up.
        flag, made, end = first.raised_flag, [], time.perf_counter() + _MOST_SECONDS
        try:
            for batch in _batches(block, device, is_whole=executable.program.function is first.xla):
                made.append(step([*batch, *captures, flag]))
                flag = made[-1][-1]
                if time.perf_counter() > end:
                    break
        except tf.errors.ResourceExhaustedError:
            raise  # XLA may have begun to reuse the variables' memory.
        except tf.errors.OpError:
            pass  # That step has changed nothing, and raises again when it runs singly.
        if made:
            *outputs, flags = _on_the_host(list(zip(*made, strict=True)), device)
            passed = np.count_nonzero(flags == 0)
            results.extend([each[place] for each in outputs] for place in range(passed))

    return MergedSteps(run, size)


def _batches(block: Block, device: str, is_whole: bool) -> list[tuple[tf.Tensor, ...]]:
    """Each copy to a GPU waits for its queued work, so the block goes there in one piece.

    Integers stay where they are if an op outside XLA, such as a lookup, may want them on the host.
    """
    columns = []
    for stacked in block.batches:
        with tf.device(device if is_whole or stacked.dtype.is_floating else stacked.device):
            columns.append(tf.unstack(stacked)[: block.steps])
    return list(zip(*columns, strict=True))


def _on_the_host(columns: list[tuple[tf.Tensor, ...]], device: str) -> list[np.ndarray]:
    """Each column, stacked. Those of one type and shape come in one copy."""
    alike: dict[tuple[tf.DType, tuple[int, ...]], list[int]] = {}
    for place, column in enumerate(columns):
        alike.setdefault((column[0].dtype, tuple(column[0].shape)), []).append(place)
    arrays: dict[int, np.ndarray] = {}
    for places in alike.values():
        with tf.device(device):
            joined = tf.raw_ops.Pack(values=[each for place in places for each in columns[place]])
        arrays.update(zip(places, np.split(joined.numpy(), len(places)), strict=True))
    return [arrays[place] for place in range(len(columns))]
