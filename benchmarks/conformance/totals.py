"""Sums up the results of a sweep, op by op."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping

from benchmarks.conformance import coverage
from benchmarks.conformance.case import Probe
from benchmarks.conformance.explained import EXPLANATIONS
from benchmarks.conformance.probing import Result, Status

AGREES, HAS_A_RULE, OUTSIDE = (
    "Agree as they are",
    "Agree with a rule or a condition",
    "Stay outside",
)
NOT_IN_PLAIN, DIFFERS = "Have no plain kernel", "Differ, unexplained"
Results = Mapping[Probe, Result]


def verdicts(results: Results) -> dict[str, str]:
    """For each registered op among those that the probes are for."""
    by_op, registered = collections.defaultdict(list), coverage.registered_ops()
    for probe, result in results.items():
        for op in registered.intersection(probe.case.ops):
            by_op[op].append(result)
    return {op: _verdict(op, each) for op, each in sorted(by_op.items())}


def _verdict(op: str, results: list[Result]) -> str:
    if any(each.unexplained for each in results):
        return DIFFERS
    having = [each for each in results if op in each.ops]
    inside = [each for each in having if each.status is Status.COMPARED and op not in each.outside]
    if not inside:
        return OUTSIDE if having else NOT_IN_PLAIN
    return HAS_A_RULE if any(op in each.rewritten for each in inside) else AGREES


def summary(results: Results) -> Iterator[str]:
    """The lines of a report in Markdown."""
    by_op, registered = verdicts(results), coverage.registered_ops()
    compared = [each for each in results.values() if each.status is Status.COMPARED]
    counts = {
        "Ops in XLA's registry": len(registered),
        **{
            verdict: list(by_op.values()).count(verdict)
            for verdict in (AGREES, HAS_A_RULE, OUTSIDE, NOT_IN_PLAIN, DIFFERS)
        },
        "Cannot be reached": len(registered & coverage.unreachable_ops()),
        "Unknown to the sweep": len(coverage.unknown_ops()),
        "Functions compiled": len(compared),
        "Batches compared": sum(each.compared for each in compared),
        "Batches that failed a condition": sum(each.held_back.total() for each in compared),
        "Functions with an explained difference": sum(bool(each.explained) for each in compared),
        "Functions with an unexplained one": sum(bool(r.unexplained) for r in results.values()),
    }
    yield from ("| | Count |", "|---|---|")
    yield from (f"| {name} | {count:,} |" for name, count in counts.items())
    for verdict in (HAS_A_RULE, OUTSIDE, NOT_IN_PLAIN, DIFFERS):
        if ops := [op for op, each in by_op.items() if each == verdict]:
            yield f"\n**{verdict}:** {', '.join(ops)}"
    for entry in EXPLANATIONS:
        names = {
            p.case.name.split("/")[0] if p.case.ops else p.case.name
            for p, result in results.items()
            if entry.name in result.explained
        }
        if names:
            yield f"\n**Explained, {entry.name}.** {entry.reason}: {', '.join(sorted(names))}"
