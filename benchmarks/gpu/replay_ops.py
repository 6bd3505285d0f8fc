"""Runs what `ops record` saved on JAX's default device, and saves the results for `ops compare`.

Several processes may share the folders: each takes the recordings that no other has begun.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import jax

from benchmarks.gpu import files
from benchmarks.gpu.executables import Executable


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.replay_ops", description=__doc__)
    parser.add_argument("recordings", type=Path)
    parser.add_argument("results", type=Path)
    args = parser.parse_args()
    args.results.mkdir(parents=True, exist_ok=True)
    for recording in sorted(args.recordings.glob("*.xz")):
        path = args.results / recording.name
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            continue
        files.write(path, "the process ended")  # It stays if XLA aborts.
        try:
            files.write(path, {key: _run(each) for key, each in files.read(recording).items()})
        except Exception as error:
            files.write(path, " ".join(str(error).split())[:300])


def _run(program: files.Program) -> dict[bytes, list[tuple[tuple[int, ...], bytes]]]:
    executable = Executable(program, jax.devices()[0])
    calls = {files.digest(call): call for call in program.calls}
    arguments = executable.put([executable.arrays(call) for call in calls.values()])
    results = jax.device_get([executable(each) for each in arguments])
    return {
        key: [(each.shape, each.tobytes()) for each in arrays]
        for key, arrays in zip(calls, results, strict=True)
    }


if __name__ == "__main__":
    main()
