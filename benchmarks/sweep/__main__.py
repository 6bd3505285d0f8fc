"""Trains around every built-in Keras class and application, plain and guarded, and compares."""

from __future__ import annotations

import argparse
import pathlib
import sys

import keras
import tensorflow as tf

from benchmarks.sweep import comparison, results, subjects, tables, workers


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", metavar="NAME", help="such as layers, LSTM, metrics/Hinge or vgg16")
    add("--jobs", type=int, default=1, help="workers at a time")
    add("--out", type=pathlib.Path, metavar="FILE", help="JSON to resume from and merge into")
    add("--again", action="store_true", help="also run the subjects that FILE already has")
    add("--timeout", type=float, default=1800, help="seconds for one subject")
    return parser


def main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    names = {each: {each.group, each.name, each.key} for each in subjects.every_subject()}
    only = set(arguments.only or ())
    if unknown := only.difference(*names.values()):
        parser.error(f"no such group or subject: {', '.join(sorted(unknown))}")
    libraries = f"TensorFlow {tf.__version__} and Keras {keras.__version__}"
    try:
        done = results.load(arguments.out, libraries) if arguments.out else {}
    except (OSError, ValueError) as error:
        parser.error(f"cannot resume from {arguments.out}: {error}")
    chosen = [each for each in names if not only or only & names[each]]
    due = [each for each in chosen if arguments.again or each.key not in done]
    tf.get_logger().setLevel("ERROR")  # It takes each new model for a needless retrace.
    finished = workers.run(due, arguments.jobs, arguments.timeout)
    for count, (subject, result) in enumerate(finished, 1):
        done[subject.key] = result
        if arguments.out:
            results.merge(arguments.out, libraries, subject.key, result)
        progress = f"{count}/{len(due)} {subject.key}: {result.status}, {result.cpu_seconds:.1f} s"
        print(progress, result.detail, file=sys.stderr)
    ordered = {each.key: done[each.key] for each in names if each.key in done}
    preamble = f"{len(ordered)} of {len(names)} subjects, with {libraries}."
    print(tables.markdown(ordered, f"{preamble} {comparison.TOLERANCES}"))
    return int(any(result.status == "disagrees" for result in ordered.values()))


if __name__ == "__main__":
    sys.exit(main())
