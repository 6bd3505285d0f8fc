"""Measures how the guard's cost grows with the graph, with nesting, and with changing lengths."""

from __future__ import annotations

import argparse
import concurrent.futures
import dataclasses
import gc
import multiprocessing
import os
import pathlib
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import keras
import numpy as np
import tensorflow as tf

from benchmarks import planning
from keras_xla_guard import guard, report

T = TypeVar("T")
_MEBIBYTE = 2**20
_ALLOWED_SLOWDOWN = 1.5
_WIDTH = 4


@dataclasses.dataclass
class Seconds:
    wall: float = 0.0
    cpu: float = 0.0

    @classmethod
    def now(cls) -> Seconds:
        return cls(time.perf_counter(), time.process_time())

    def elapsed(self) -> Seconds:
        now = Seconds.now()
        return Seconds(now.wall - self.wall, now.cpu - self.cpu)

    def __str__(self) -> str:
        return f"{self.cpu:.2f} ({self.wall:.2f})"


def _training_step(forward: Callable[[tf.Tensor], tf.Tensor], weights: list[tf.Variable]) -> Any:
    @tf.function(input_signature=[tf.TensorSpec((2, _WIDTH))], autograph=False)
    def step(x: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(forward(x)))
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            weight.assign_sub(0.01 * gradient)
        return loss

    return step


def residual_step(blocks: int) -> Any:
    pairs = [(tf.Variable(tf.eye(_WIDTH)), tf.Variable(tf.zeros(_WIDTH))) for _ in range(blocks)]

    def forward(x: tf.Tensor) -> tf.Tensor:
        for kernel, bias in pairs:
            centred = x - tf.reduce_mean(x, axis=-1, keepdims=True)
            x += tf.tanh(tf.nn.bias_add(centred @ kernel, bias))
        return x

    return _training_step(forward, tf.nest.flatten(pairs))


def nested_step(depth: int) -> Any:
    kernel = tf.Variable(tf.eye(_WIDTH))

    def forward(x: tf.Tensor, left: int = depth) -> tf.Tensor:
        if not left:
            return tf.tanh(x @ kernel)
        _, x = tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, forward(y, left - 1)), (0, x))
        return x

    return _training_step(forward, [kernel])


def plan(concrete: Any) -> Any:
    return planning.plan(concrete, tf.zeros((2, _WIDTH)))


def _planning_row(label: str, step: Any) -> list[object]:
    # The first plan of a process also reads the kernel registry and fills caches.
    plan(nested_step(1).get_concrete_function())
    start = Seconds.now()
    concrete = step.get_concrete_function()
    tracing = start.elapsed()
    start = Seconds.now()
    regions = len(plan(concrete).regions)
    planned = start.elapsed()
    # In a second pass, because following allocations slows Python severalfold.
    tracemalloc.start()
    plan(concrete)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    ops = planning.count_ops(concrete)
    each = f"{1e6 * planned.cpu / ops:.0f}", f"{peak / _MEBIBYTE:.1f}", f"{peak / ops:.0f}"
    return [label, f"{ops:,}", regions, tracing, planned, *each]


def _row_of_size(ops: int) -> list[object]:
    two, three = (planning.count_ops(residual_step(n).get_concrete_function()) for n in (2, 3))
    blocks = max(1, round(ops / (three - two)))
    return _planning_row(f"{blocks:,} residual blocks", residual_step(blocks))


def _row_of_depth(depth: int) -> list[object]:
    return _planning_row(f"Loops {depth} deep", nested_step(depth))


def planning_section(sizes: Sequence[int], depth: int) -> str:
    rows = [_in_own_process(_row_of_size, ops) for ops in sizes]
    rows += [_in_own_process(_row_of_depth, each) for each in range(1, depth + 1)]
    head = "Training step", "Ops", "Regions", "TensorFlow's tracing", "Planning"
    table = _table((*head, "CPU µs per op", "Peak Python MiB", "Bytes per op"), rows)
    return f"### Planning\n\nSeconds of CPU, and of wall time in brackets.\n\n{table}"


@dataclasses.dataclass
class Run:
    total: Seconds = dataclasses.field(default_factory=Seconds)
    startup: Seconds = dataclasses.field(default_factory=Seconds)
    compilations: int = 0
    resident: dict[int, str] = dataclasses.field(default_factory=dict)
    findings: list[str] = dataclasses.field(default_factory=list)
    loss: float = 0.0


class _Meter(keras.callbacks.Callback):
    def __init__(self, run: Run, steps: int, is_guarded: bool) -> None:
        super().__init__()
        self._run, self._is_guarded = run, is_guarded
        self._marks = {steps * quarter // 4 for quarter in range(1, 5)}

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._start = Seconds.now()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        step, startup = self._start.elapsed(), self._run.startup
        # The total is that of the steps, since a report after each is this meter's own cost.
        self._run.total.wall += step.wall
        self._run.total.cpu += step.cpu
        if self._is_guarded:
            wall = sum(function.startup_seconds for function in report(self.model).functions)
            # The report has wall time only, so give it the same share of this step's CPU time.
            startup.cpu += step.cpu * min(1, (wall - startup.wall) / step.wall)
            startup.wall = wall
        if batch + 1 in self._marks:
            self._run.resident[batch + 1] = _resident_mebibytes()


def _resident_mebibytes() -> str:
    figures = pathlib.Path("/proc/self/statm")
    if not figures.exists():
        return "unknown"
    return f"{int(figures.read_text().split()[1]) * os.sysconf('SC_PAGE_SIZE') / _MEBIBYTE:.0f}"


def _train_on_lengths(steps: int, lengths: int, is_guarded: bool) -> Run:
    keras.utils.set_random_seed(0)
    rng, layers, shortest = np.random.default_rng(0), keras.layers, 8
    tokens = tf.constant(rng.integers(0, 100, (8, shortest + lengths), dtype="int32"))
    labels = tf.constant(rng.normal(size=(8, 1)), tf.float32)
    order = rng.permutation(shortest + np.arange(steps) % lengths)
    data = tf.data.Dataset.from_tensor_slices(order).map(lambda n: (tokens[:, :n], labels))
    inputs = keras.Input((None,), dtype="int32")
    x = layers.Embedding(100, 16)(inputs)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(1, 16)(x, x))
    model = keras.Model(inputs, layers.Dense(1)(layers.GlobalAveragePooling1D()(x)))
    model.compile("adam", "mse", jit_compile=False)
    if is_guarded:
        guard(model, mode="xla", verbose=0)
    run = Run()
    meter = _Meter(run, steps, is_guarded)
    run.loss = model.fit(data, shuffle=False, verbose=0, callbacks=[meter]).history["loss"][0]
    if is_guarded:
        found = report(model)
        run.compilations = sum(s.compilations for f in found.functions for s in f.stages)
        run.findings = sorted({finding.id for finding in found.findings})
    return run


def lengths_section(steps: int, lengths: int) -> str:
    plain, guarded = runs = [
        _in_own_process(_train_on_lengths, steps, lengths, each) for each in (False, True)
    ]
    head = ["Run", "Total", "Guard's start-up", "Compilations", "Mean loss"]
    head += [f"MiB at step {step:,}" for step in plain.resident]
    rows = [
        [name, run.total, run.startup, run.compilations, f"{run.loss:.6g}", *run.resident.values()]
        for name, run in zip(("Plain", "Guarded"), runs, strict=True)
    ]
    notes = [f"- Findings: {', '.join(guarded.findings) or 'none'}."]
    for clock, name in (("cpu", "CPU"), ("wall", "Wall")):
        total, base, startup = (
            getattr(each, clock) for each in (guarded.total, plain.total, guarded.startup)
        )
        bound = _ALLOWED_SLOWDOWN * base + startup
        notes.append(
            f"- {name} time: {total:.1f} s is {'within' if total <= bound else 'OVER'} "
            f"{_ALLOWED_SLOWDOWN} x {base:.1f} + {startup:.1f} = {bound:.1f} s."
        )
    return (
        f"### {steps:,} steps with {lengths} lengths\n\nOne attention block. Seconds of CPU, and "
        f"of wall time in brackets; memory is resident.\n\n{_table(head, rows)}\n\n"
    ) + "\n".join(notes)


def _in_own_process(work: Callable[..., T], *arguments: Any) -> T:
    """Forks, to share the import. So this process itself must never run a TensorFlow op."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        result = pool.submit(work, *arguments).result()
    print(f"Done: {work.__name__}{arguments}", file=sys.stderr)
    return result


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    add = parser.add_argument
    add("--only", choices=("planning", "lengths"))
    add("--ops", type=_positive, nargs="+", default=[5_000, 50_000], help="graph sizes to aim at")
    add("--depth", type=_positive, default=5, help="the deepest nest of loops")
    add("--steps", type=_positive, default=2_000)
    add("--lengths", type=_positive, default=200)
    arguments = parser.parse_args()
    # Otherwise a child's first full collection would copy all that was imported.
    gc.freeze()
    print(f"TensorFlow {tf.__version__}, Keras {keras.__version__}.", flush=True)
    if arguments.only != "lengths":
        print(f"\n{planning_section(arguments.ops, arguments.depth)}", flush=True)
    if arguments.only != "planning":
        print(f"\n{lengths_section(arguments.steps, arguments.lengths)}")


if __name__ == "__main__":
    main()
