"""Runs subjects in forked workers, which share one import and may crash alone."""

from __future__ import annotations

import collections
import dataclasses
import gc
import multiprocessing
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

from benchmarks.sweep.comparison import compare
from benchmarks.sweep.results import Result
from benchmarks.sweep.subjects import Subject

# A worker pays once to start TensorFlow and XLA, but never frees what it has compiled.
_BATCH = 50


@dataclasses.dataclass
class _Worker:
    process: BaseProcess
    left: list[Subject]
    deadline: float
    ran_plain: bool = False


def run(subjects: Sequence[Subject], jobs: int, timeout: float) -> Iterator[tuple[Subject, Result]]:
    # Otherwise each worker's collector would walk, and so copy, all that was imported.
    gc.freeze()
    queue = collections.deque(_batches(subjects, jobs))
    workers: dict[Connection, _Worker] = {}
    try:
        while queue or workers:
            while queue and len(workers) < jobs:
                pipe, worker = _start(queue.popleft(), timeout)
                workers[pipe] = worker
            wait(list(workers), timeout=1)
            for pipe, worker in list(workers.items()):
                result, is_alive = _poll(pipe, worker)
                if result is None:
                    continue
                yield worker.left.pop(0), result
                worker.deadline, worker.ran_plain = time.monotonic() + timeout, False
                if not is_alive or not worker.left:
                    _stop(pipe, workers.pop(pipe))
                    if worker.left:
                        queue.appendleft(worker.left)
    finally:
        for pipe, worker in workers.items():
            _stop(pipe, worker)


def _batches(subjects: Sequence[Subject], jobs: int) -> list[list[Subject]]:
    small = [subject for subject in subjects if subject.group != "applications"]
    size = min(_BATCH, len(small) // jobs + 1)
    batches = [small[start : start + size] for start in range(0, len(small), size)]
    return batches + [[subject] for subject in subjects if subject.group == "applications"]


def _start(batch: list[Subject], timeout: float) -> tuple[Connection, _Worker]:
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(theirs, batch), daemon=True)
    process.start()
    theirs.close()
    return ours, _Worker(process, batch, time.monotonic() + timeout)


def _serve(pipe: Connection, batch: list[Subject]) -> None:
    for subject in batch:
        start = time.process_time()
        # None says that plain has run, so that a crash after it counts against the guard.
        result = compare(subject, ran_plain=lambda: pipe.send(None))
        result.cpu_seconds = time.process_time() - start
        pipe.send(result)


def _poll(pipe: Connection, worker: _Worker) -> tuple[Result | None, bool]:
    """The current subject's result if it has one, and whether the worker can go on."""
    try:
        if pipe.poll():
            message = pipe.recv()
            worker.ran_plain = True
            return message, True
    except EOFError:
        worker.process.join()
        return _lost(worker, f"its process died with code {worker.process.exitcode}"), False
    if time.monotonic() < worker.deadline:
        return None, True
    return _lost(worker, "it ran out of time"), False


def _lost(worker: _Worker, why: str) -> Result:
    return Result("disagrees" if worker.ran_plain else "not-plain", why)


def _stop(pipe: Connection, worker: _Worker) -> None:
    worker.process.kill()
    worker.process.join()
    pipe.close()
