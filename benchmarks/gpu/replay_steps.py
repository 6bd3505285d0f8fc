"""Times and checks what `record_steps` saved, on JAX's default device."""

from __future__ import annotations

import argparse
import concurrent.futures
import json
import statistics
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.gpu import files
from benchmarks.gpu.executables import Executable

_ROUNDS, _ROUND_SECONDS = 7, 0.05


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.replay_steps", description=__doc__)
    parser.add_argument("recordings", nargs="+", type=Path)
    parser.add_argument("--no-cpu", action="store_true", help="do not compare with the CPU")
    args = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}", flush=True)
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        pending = {
            path.stem: {name: pool.submit(_Form, each) for name, each in files.read(path).items()}
            for path in args.recordings
        }
    for workload, futures in pending.items():
        forms = {name: each.result() for name, each in futures.items() if not each.exception()}
        for name in futures.keys() - forms.keys():
            print(workload, name, f"{futures[name].exception()!s:.300}")
        times = _times(forms)
        for name, form in forms.items():
            facts = times[name] | form.checks(name == "guard" and not args.no_cpu)
            print(workload, name, json.dumps(facts), flush=True)


class _Form:
    """The programs of one step, each on its own inputs."""

    def __init__(self, programs: list[files.Program]) -> None:
        self._executables = [Executable(each, jax.devices()[0]) for each in programs]

    def start(self) -> list[list[Any]]:
        return [each.put(each.arrays(each.program.calls[0])) for each in self._executables]

    def seconds(self, state: list[list[Any]], steps: int, reads_flag: bool) -> float:
        began = time.perf_counter()
        for _ in range(steps):
            results = [each(held) for each, held in zip(self._executables, state, strict=True)]
            if reads_flag:
                self._executables[-1].flag(results[-1])
        jax.block_until_ready(results[-1][0])
        return (time.perf_counter() - began) / steps

    def flags(self, state: list[list[Any]]) -> list[int]:
        return [each.flag(each(held)) for each, held in zip(self._executables, state, strict=True)]

    def checks(self, compares_with_cpu: bool) -> dict[str, Any]:
        first, second = ([_run(each) for each in self._executables] for _ in range(2))
        last = self._executables[-1]
        facts = {
            "repeats": all(map(_are_identical, first, second)),
            "temporary MiB": max(
                each.loaded.get_compiled_memory_stats().temp_size_in_bytes >> 20
                for each in self._executables
            ),
            "stops NaN": _stops_nan(last),
        }
        if compares_with_cpu:
            on_cpu = _run(Executable(last.program, jax.devices("cpu")[0]))
            distances = [_distance(*pair) for pair in zip(on_cpu, first[-1], strict=True)]
            facts["from CPU: median, 90%, most"] = [
                f"{each:.0e}" for each in np.quantile(distances, [0.5, 0.9, 1])
            ]
        return facts


def _times(forms: dict[str, _Form]) -> dict[str, dict[str, Any]]:
    """The forms take turns. A flag that is up would mean that the timed steps changed nothing."""
    states = {name: form.start() for name, form in forms.items()}
    for name, form in forms.items():
        form.seconds(states[name], 3, True)
    slowest = max(form.seconds(states[name], 3, True) for name, form in forms.items())
    steps = max(5, int(_ROUND_SECONDS / slowest))
    rounds: dict[tuple[str, bool], list[float]] = {}
    for _ in range(_ROUNDS):
        for name, form in forms.items():
            for reads_flag in (False, True):
                seconds = form.seconds(states[name], steps, reads_flag)
                rounds.setdefault((name, reads_flag), []).append(1e3 * seconds)
    return {
        name: {
            "ms": round(statistics.median(rounds[name, False]), 3),
            "range": round(max(rounds[name, False]) / min(rounds[name, False]), 2),
            "ms, reading the flag": round(statistics.median(rounds[name, True]), 3),
            "flags": form.flags(states[name]),
        }
        for name, form in forms.items()
    }


def _run(executable: Executable, arrays: list[np.ndarray] | None = None) -> list[np.ndarray]:
    arguments = executable.put(arrays or executable.arrays(executable.program.calls[0]))
    return [np.asarray(each) for each in executable(arguments)]


def _stops_nan(executable: Executable) -> bool:
    """Whether NaN in the first matrix raises the flag, and leaves every variable as it was."""
    arrays, updated = executable.arrays(executable.program.calls[0]), executable.program.updated
    place = next(i for i, each in enumerate(arrays) if each.dtype.kind == "f" and each.ndim > 1)
    arrays[place] = np.full_like(arrays[place], np.nan)
    results = _run(executable, arrays)
    is_unchanged = _are_identical(
        [arrays[each] for each in updated], results[len(results) - len(updated) :]
    )
    return bool(executable.flag(results)) and is_unchanged


def _are_identical(first: list[np.ndarray], second: list[np.ndarray]) -> bool:
    return all(a.tobytes() == b.tobytes() for a, b in zip(first, second, strict=True))


def _distance(expected: np.ndarray, actual: np.ndarray) -> float:
    expected, actual = expected.astype("float64"), actual.astype("float64")
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) + 1e-30))


if __name__ == "__main__":
    main()
