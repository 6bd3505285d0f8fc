"""The sweep's results as Markdown."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence

from benchmarks.sweep.results import Result

# Findings that mean that the guard's first attempt was wrong, though the ladder hid it.
_RETREATS = ("guard-fault", "region-plain", "compile-error", "wrong-result")


def markdown(results: dict[str, Result], preamble: str) -> str:
    def details(*statuses: str) -> list[str]:
        return [f"{k}: {r.detail}" for k, r in results.items() if r.status in statuses and r.detail]

    retreats = [
        f"{key}: [{finding['id']}] {' '.join(finding['what_happened'].split())}"
        for key, result in results.items()
        for finding in result.findings
        if finding["id"] in _RETREATS
    ]
    sections = {
        "Totals": f"{preamble}\n\n{_totals(results)}",
        "Disagreements": _list(details("disagrees")),
        "Where the guard had to retreat": _list(retreats),
        "Outside XLA": _outside(results),
        "Does not run plain": _list(details("not-plain")),
        "No recipe": _list(details("no-recipe")),
        "Notes": _list(details("agrees")),
    }
    return "\n\n".join(f"### {title}\n\n{body}" for title, body in sections.items())


def _totals(results: dict[str, Result]) -> str:
    groups = collections.defaultdict(list)
    for key, result in results.items():
        groups[key.partition("/")[0]].append(result)
    rows = [
        (
            group,
            len(each),
            sum(result.status != "no-recipe" for result in each),
            sum(result.runs_plain for result in each),
            sum(result.status == "agrees" for result in each),
            sum(result.is_wholly_in_xla for result in each),
            round(sum(result.cpu_seconds for result in each)),
        )
        for group, each in {**groups, "all": list(results.values())}.items()
    ]
    head = "Group", "Subjects", "With a recipe", "Run plain", "Agree", "Wholly in XLA", "CPU s"
    return _table(head, rows)


def _outside(results: dict[str, Result]) -> str:
    rows = []
    for key, result in results.items():
        if result.runs_plain and not result.is_wholly_in_xla:
            causes = {
                f"{finding['op']} [{finding['id']}]".strip()
                for finding in result.findings
                if finding["outcome"] in ("outside", "plain")
                or finding["id"] == "data-dependent-constant"
            }
            share = f"{result.ops_outside} of {result.ops_outside + result.ops_in_xla}"
            rows.append((key, share, ", ".join(sorted(causes)) or "no finding"))
    return _table(("Subject", "Ops outside", "Op and finding"), rows) if rows else "None."


def _list(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines) or "None."


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
