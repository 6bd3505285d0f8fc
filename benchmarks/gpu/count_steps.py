"""Compiles what `record_steps` saved for a GPU that is not there, and prints a table of counts."""

from __future__ import annotations

import argparse
import statistics
import sys
from pathlib import Path

from benchmarks.gpu import files, launches
from benchmarks.gpu.absent_gpu import CARDS, AbsentGpu

_FORMS = ("stock", "guard")
_COLUMNS = ("launches", "library", "open loops", "MB accessed", "peak MB")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.count_steps", description=__doc__)
    parser.add_argument("recordings", nargs="+", type=Path)
    parser.add_argument("--card", choices=CARDS, default="t4")
    parser.add_argument("--dump", type=Path, help="a folder for the optimized HLO")
    args = parser.parse_args()
    gpu, ratios, failures = AbsentGpu(args.card), [], 0
    print(f"| {args.card}, stock / guard | {' | '.join(_COLUMNS)} |\n|---{'|---:' * 5}|")
    for path in args.recordings:
        found, recorded = {}, files.read(path)
        for form in filter(recorded.get, _FORMS):
            try:
                dump = args.dump and args.dump / f"{path.stem}-{form}"
                found[form] = _figures(gpu, recorded[form], dump)
            except RuntimeError as error:
                failures += form == "guard"
                print(f"{path.stem}, {form}: {error!s:.300}", file=sys.stderr)
        cells = (
            " / ".join(f"{found[form][column]:,g}" if form in found else "-" for form in _FORMS)
            for column in _COLUMNS
        )
        print(f"| `{path.stem}` | {' | '.join(cells)} |", flush=True)
        if len(found) == len(_FORMS):
            ratios.append(found["guard"]["bytes"] / found["stock"]["bytes"])
    if ratios:
        print(f"\nBytes over stock's, geometric mean: {statistics.geometric_mean(ratios):.2f}")
    sys.exit(bool(failures))


def _figures(gpu: AbsentGpu, programs: list[files.Program], dump: Path | None) -> dict[str, float]:
    """Those of all of a step's regions together."""
    compiled = [gpu.compile(each) for each in programs]
    if dump is not None:
        dump.parent.mkdir(parents=True, exist_ok=True)
        dump.with_suffix(".hlo").write_text("\n".join(each.optimized_hlo for each in compiled))
    counts = sum((launches.count(each.optimized_hlo) for each in compiled), launches.Counts())
    accessed = sum(each.bytes_accessed for each in compiled)
    return {
        **{column: counts[column] for column in _COLUMNS},
        "bytes": accessed,
        "MB accessed": round(accessed / 1e6, 1),
        "peak MB": round(max(each.peak_bytes for each in compiled) / 1e6, 1),
    }


if __name__ == "__main__":
    main()
