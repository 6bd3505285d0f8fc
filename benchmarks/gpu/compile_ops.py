"""Compiles what `ops record` saved for a GPU that is not there, and names what XLA refuses."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from benchmarks.gpu import files
from benchmarks.gpu.absent_gpu import CARDS, AbsentGpu


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.compile_ops", description=__doc__)
    parser.add_argument("recordings", type=Path)
    parser.add_argument("--card", choices=CARDS, default="t4")
    args = parser.parse_args()
    gpu, paths, refused = AbsentGpu(args.card), sorted(args.recordings.glob("*.xz")), 0
    for path in paths:
        try:
            gpu.compile(next(iter(files.read(path).values())))
        except RuntimeError as error:
            refused += 1
            print(f"{path.name}: {error!s:.300}", flush=True)
    print(f"{len(paths) - refused} of {len(paths)} regions compile for {args.card}.")
    sys.exit(bool(refused))


if __name__ == "__main__":
    main()
