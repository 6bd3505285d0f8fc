"""Runs probes in a forked process, so that a kernel that aborts costs one probe only."""

from __future__ import annotations

import gc
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection

import tensorflow as tf

from benchmarks.conformance.case import Probe
from benchmarks.conformance.probing import Result, Status, run_probe

# XLA never frees what it has compiled.
_PROBES_PER_PROCESS = 300
_SECONDS_PER_PROBE = 120
Run = Callable[[Probe], Result]


def run_apart(probes: Sequence[Probe], run: Run = run_probe) -> Iterator[Result]:
    """One result for each probe. Call it before this process has run any TensorFlow op."""
    gc.freeze()  # Otherwise each worker's collector would copy all that was imported.
    context, done = multiprocessing.get_context("fork"), 0
    while done < len(probes):
        share = probes[done : done + _PROBES_PER_PROCESS]
        ours, theirs = context.Pipe(duplex=False)
        worker = context.Process(target=_serve, args=(share, run, theirs), daemon=True)
        worker.start()
        theirs.close()
        try:
            for _ in share:
                done += 1
                if not ours.poll(_SECONDS_PER_PROBE):
                    yield _failure("it ran out of time")
                    break
                yield ours.recv()
        except EOFError:
            yield _failure("its process died")
        finally:
            worker.kill()
            worker.join()


def _serve(probes: Sequence[Probe], run: Run, pipe: Connection) -> None:
    # The graphs are so small that handing their ops to other threads is most of their time.
    tf.config.threading.set_inter_op_parallelism_threads(1)
    tf.config.threading.set_intra_op_parallelism_threads(1)
    for probe in probes:
        try:
            pipe.send(run(probe))
        except Exception as error:
            pipe.send(_failure(f"{type(error).__name__}: {' '.join(str(error).split()):.300}"))


def _failure(reason: str) -> Result:
    return Result(Status.COMPARED, unexplained={"any": reason})
