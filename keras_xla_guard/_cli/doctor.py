"""Check that XLA and the guard work on this machine, for a bug report or after a repair."""

from __future__ import annotations

import argparse
import json
import os

from keras_xla_guard._cli.native_output import start_quietly
from keras_xla_guard._report.text import count_of, printable

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")


def main(arguments: argparse.Namespace) -> int:
    # A job may be running on the GPU, and these checks need little of its memory.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    start_quietly()
    from keras_xla_guard._doctor import examination

    def say(line: str) -> None:
        # At once, so that the lines so far are there even if XLA ends the process.
        if not arguments.json:
            print(printable(line), flush=True)

    machine, results = examination.machine(), []
    os.environ.pop("KERAS_XLA_GUARD", None)
    for name, value in machine.items():
        say(f"{name}: {(', '.join(value) or 'none') if isinstance(value, list) else value}")
    say("")
    for result in examination.examine():
        results.append(result)
        verdict = "ok" if result.passed else "FAULT"
        say(f"{result.device}  {verdict:5}  {result.check}: {result.detail}")
    faults = sum(not result.passed for result in results)
    say("")
    say(f"{count_of(faults, 'fault')}." if faults else "XLA and the guard work on these devices.")
    if arguments.json:
        checks = [result._asdict() for result in results]
        summary = {"version": FORMAT_VERSION, "passed": not faults, "machine": machine}
        print(json.dumps({**summary, "checks": checks}, indent=2))
    return int(bool(faults))
