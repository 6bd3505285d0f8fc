"""Compares every op that XLA has with its plain kernel, on a mild batch and on hard ones."""

from __future__ import annotations

import argparse
import sys

import tensorflow as tf

from benchmarks.conformance import coverage, totals, workers
from benchmarks.conformance.cases import families


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.conformance", description=__doc__)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="such as images, or SqrtGrad")
    only = set(parser.parse_args().only or ())
    named = [({family, c.name, *c.ops}, c) for family, cases in families().items() for c in cases]
    if unknown := only.difference(*(names for names, _ in named)):
        parser.error(f"no such family, op or case: {', '.join(sorted(unknown))}")
    probes = [p for names, case in named if not only or only & names for p in case.probes()]
    tf.get_logger().setLevel("ERROR")  # It takes each probe for a needless retrace.
    results = {}
    for probe, result in zip(probes, workers.run_apart(probes), strict=True):
        results[probe] = result
        for kind, example in result.unexplained.items():
            print(f"{probe}, {kind}: {example}", flush=True)
        if len(results) % 500 == 0:
            print(f"{len(results)} of {len(probes)}", file=sys.stderr)
    print(f"\nTensorFlow {tf.__version__}\n", *totals.summary(results), sep="\n")
    if unknown := coverage.unknown_ops():
        print(f"\n**Unknown to the sweep:** {', '.join(sorted(unknown))}")
    return int(bool(unknown) or any(result.unexplained for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
