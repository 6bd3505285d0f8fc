"""Time Keras steps with the guard, and with each switch that a user could flip instead.

python -m benchmarks.speed --only lstm cnn --out results
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import platform
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import tables, turns
from benchmarks.catalogue import CONTENDERS, UNVERIFIED, WORKLOADS, Contender
from benchmarks.results import Row, Settings

FORMAT_VERSION = 1
_SETTINGS_HELP = {
    "rounds": "timed rounds for each contender",
    "round_seconds": "the least length of a round",
    "close_seconds": "seconds of further rounds for the contenders within a fifth of the fastest",
    "settle_seconds": "the most warm-up seconds in which the guard may choose a plan",
    "timeout": "seconds after which a contender that does not answer counts as failed",
}


def main() -> None:
    args = _parse_arguments()
    settings = Settings(**{name: getattr(args, name) for name in _SETTINGS_HELP})
    contenders = [each for each in (*CONTENDERS, UNVERIFIED) if each.name in args.contenders]
    if args.against:
        contenders.append(Contender("guard-other", guard_mode="auto", checkout=args.against))
    names = [each.name for each in contenders]
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    context = turns.process_context(fork=not args.no_fork)

    rows, environment = [], _host()
    with tempfile.TemporaryDirectory() as scratch:
        logs = args.logs or Path(scratch)
        for folder in filter(None, (logs, args.out)):
            folder.mkdir(parents=True, exist_ok=True)
        for workload in (each for each in WORKLOADS if each.name in args.only):
            start = time.perf_counter()
            row, seen = turns.measure(context, workload, contenders, settings, logs)
            rows.append(row)
            environment.update(seen)
            print(_progress(row, time.perf_counter() - start), file=sys.stderr, flush=True)

    print(tables.markdown(rows, names, environment), end="")
    if args.out:
        _write(args.out, rows, names, environment, settings)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.speed", description=__doc__.splitlines()[0]
    )
    for option, usual, others in (
        ("--only", WORKLOADS, ()),
        ("--contenders", CONTENDERS, [UNVERIFIED]),
    ):
        names = [entry.name for entry in (*usual, *others)]
        parser.add_argument(
            option,
            nargs="+",
            choices=names,
            default=names[: len(usual)],
            metavar="NAME",
            help=", ".join(names),
        )
    parser.add_argument(
        "--against",
        type=os.path.abspath,
        metavar="FOLDER",
        help="also measure that checkout's guard",
    )
    for name, default in dataclasses.asdict(Settings()).items():
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            type=type(default),
            default=default,
            help=f"{_SETTINGS_HELP[name]} (default: {default:g})",
        )
    parser.add_argument("--out", type=Path, help="a folder for speed.json, speed.md and speed.png")
    parser.add_argument("--logs", type=Path, help="a folder that keeps each contender's output")
    parser.add_argument(
        "--no-fork", action="store_true", help="import TensorFlow anew in each process"
    )
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    return args


def _host() -> dict[str, str]:
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {
        "CPU": f"{next(models, platform.processor())}, {cores} cores",
        "System": f"{platform.system()} {platform.machine()}",
        "Python": platform.python_version(),
    }


def _progress(row: Row, seconds: float) -> str:
    if row.skipped:
        return f"{row.workload}: skipped, as {row.skipped}"
    steps = [
        f"{name} {result.median * 1000:.2f} ms" if result.median else f"{name} error"
        for name, result in row.results.items()
    ]
    return f"{row.workload} ({seconds:.0f} s): {', '.join(steps)}"


def _write(
    folder: Path,
    rows: Sequence[Row],
    contenders: Sequence[str],
    environment: dict[str, str],
    settings: Settings,
) -> None:
    record = {
        "version": FORMAT_VERSION,
        "environment": environment,
        "settings": dataclasses.asdict(settings),
        "geometric_means": tables.geometric_means(rows, contenders),
        "workloads": [dataclasses.asdict(row) for row in rows],
    }
    (folder / "speed.json").write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
    text = tables.markdown(rows, contenders, environment)
    (folder / "speed.md").write_text(text, encoding="utf-8")
    if "plain" not in contenders or len(contenders) < 2:
        print("No chart: it needs plain and another contender.", file=sys.stderr)
        return
    from benchmarks import chart  # Only this needs matplotlib.

    chart.draw(rows, contenders, folder / "speed.png")


if __name__ == "__main__":
    main()
