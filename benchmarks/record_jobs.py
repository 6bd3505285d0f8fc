"""Records what the guard's work costs and gains on real jobs, for tests/schedule/replay.py.

Each job runs in a process of its own, in which the steps wait for the work, and every variant that
the guard would consider is built and raced. The process ends there.
"""

from __future__ import annotations

import argparse
import collections
import dataclasses
import json
import multiprocessing
import os
import runpy
from pathlib import Path
from typing import Any

from benchmarks.catalogue import WORKLOADS
from keras_xla_guard._schedule import challengers, scheduler
from keras_xla_guard._schedule.messages import Outcome, Task
from keras_xla_guard._schedule.state import State
from keras_xla_guard._schedule.variants import PLAIN, Variant

RECORDINGS = Path(__file__).parents[1] / "tests" / "schedule" / "recorded_jobs.json"
_MOST_COMPILATIONS = 3
# A step that has run fewer times may be a warm-up, or a short last batch.
_LEAST_STEPS = 6


class _Recorder:
    """Stands in for the policy. It follows the first trace that gets going."""

    def __init__(self, name: str, writes: bool) -> None:
        self._name, self._writes = name, writes
        self._state: State | None = None
        self._seconds = collections.Counter[Variant | None]()
        self._finish = scheduler.finish

    def due(self, state: State) -> list[challengers.Challenger]:
        is_wanted = state.costs.writes == self._writes and state.total.steps >= _LEAST_STEPS
        self._state = self._state or (state if is_wanted else None)
        shape = state.step.shape
        if state is not self._state or state.frequency(shape) < 0.5:
            return []
        may_compile = sum(bool(v and v.uses_xla) for v in self._seconds) < _MOST_COMPILATIONS
        found = [
            challengers.Challenger(each, None if state.runs(each, shape) else Task.PREPARE)
            for each in challengers.candidates(state, state.champion(shape))
            if may_compile or not each.uses_xla or state.runs(each, shape)
        ]
        if not found:
            self.save_and_exit()
        return sorted(found, key=lambda each: each.task is not None)

    def finish(self, state: State, outcome: Outcome, seconds: float) -> None:
        work = state.work
        if state is self._state and work and work.task in (Task.PLAN, Task.PREPARE):
            self._seconds[work.variant if work.task is Task.PREPARE else None] += seconds  # type: ignore[assignment]
        self._finish(state, outcome, seconds)

    def save_and_exit(self) -> None:
        state = self._state
        if state is None or state.search.first_guess not in state.search.times:
            print(f"{self._name} has ended before XLA was timed.", flush=True)
            os._exit(0)
        variants = [
            {
                **_described(each),
                "preparing": _rounded(self._seconds[each]),
                "step": _rounded(state.seconds(each, state.step.shape)),
            }
            for each in {PLAIN: 0.0, **state.search.times}
        ]
        recordings = json.loads(RECORDINGS.read_text()) if RECORDINGS.exists() else {}
        recordings[self._name] = {
            "costs": dataclasses.asdict(state.costs)
            | {"tracing_seconds": _rounded(state.costs.tracing_seconds)},
            "planning": _rounded(self._seconds[None]),
            "first_guess": _described(state.search.first_guess),
            "families": [each.value for each in state.search.families],
            "variants": variants,
        }
        lines = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in recordings.items())
        RECORDINGS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        os._exit(0)


def _described(variant: Variant) -> dict[str, Any]:
    return variant._asdict() | {"families": sorted(each.value for each in variant.families)}


def _rounded(seconds: float) -> float:
    return float(f"{seconds:.3g}")


def _record(job: str) -> None:
    workload = next((each for each in WORKLOADS if each.name == job), None)
    recorder = _Recorder(Path(job).stem, writes=workload is None or workload.call == "fit")
    challengers.due, scheduler.finish = recorder.due, recorder.finish
    challengers.is_prepared_beside_steps = lambda state, variant: False
    if workload is None:
        runpy.run_path(job, run_name="__main__")
    else:
        _run_workload(workload.builder, workload.call)
    recorder.save_and_exit()


def _run_workload(builder: str, call: str) -> None:
    import keras
    import numpy as np

    from benchmarks import workloads
    from keras_xla_guard import guard

    job = getattr(workloads, builder)(np.random.default_rng(0))
    optimizer = keras.optimizers.Adam(job.learning_rate)
    guard(job.model).compile(optimizer, job.loss, metrics=list(job.metrics), jit_compile=False)
    data = job.data.cache().repeat().prefetch(2)
    if call == "fit":
        job.model.fit(data, steps_per_epoch=10_000, shuffle=False, verbose=0)
    else:
        job.model.predict(data, steps=10_000, verbose=0)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.record_jobs", description=__doc__)
    parser.add_argument("jobs", nargs="+", help="names of workloads, or scripts that use the guard")
    for job in parser.parse_args().jobs:
        process = multiprocessing.get_context("spawn").Process(target=_record, args=(job,))
        process.start()
        process.join()


if __name__ == "__main__":
    main()
