"""Reads the report of a function off its plan."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable, Iterator

from keras_xla_guard._build.executable import Executable
from keras_xla_guard._diagnose.obstacles import Obstacle, Unreported, finding_at
from keras_xla_guard._graph.ir import Graph, Node, within
from keras_xla_guard._partition.plan import RegionPlan
from keras_xla_guard._report.findings import Finding
from keras_xla_guard._report.functions import FunctionReport, LayerPlacement, Stage
from keras_xla_guard._reproduce.evidence import Evidence
from keras_xla_guard._trial.history import UNTRIED, History

_MOST_NAMES = 8
_REFUSALS = ("compile-error", "no-kernel", "nondeterministic-op")
_UNCOUNTED = ("Const", "NoOp")


def describe(
    blank: FunctionReport, executable: Executable, history: History, was_compared: bool
) -> FunctionReport:
    """`blank` has the function's name."""
    prepared = executable.prepared
    outside = [
        node
        for node, reason in executable.plan.outside.items()
        if node.op not in _UNCOUNTED and reason is not Unreported.BOOKKEEPING
        if node not in prepared.added and not node.origin.is_keras_loop()
    ]
    inside = [n for region in executable.regions for n in region.walk() if n.op not in _UNCOUNTED]
    return dataclasses.replace(
        blank,
        device=prepared.target.device_type,
        stages=tuple(_stages(executable, history, prepared.graph, 0, set(outside))),
        layers=_layers(inside, outside),
        findings=tuple(_merged(_findings(executable, inside, outside))),
        verified=was_compared and any(each.approved for each in history.values()),
    )


def _findings(executable: Executable, inside: list[Node], outside: list[Node]) -> Iterator[Finding]:
    plan, policy = executable.plan, executable.policy
    for node in outside:
        obstacle = plan.outside[node]
        if not isinstance(obstacle, Obstacle):
            continue
        if obstacle.id == "region-plain":
            yield Finding(obstacle.id, detail=obstacle.detail)
        elif node.op != "Identity":
            evidence = obstacle.evidence
            if evidence is None and obstacle.id in (*_REFUSALS, "wrong-result"):
                evidence = Evidence((node,), is_refusal=obstacle.id in _REFUSALS)
            yield finding_at(obstacle.id, node, obstacle.detail, evidence)
    for node in inside:
        if node in policy.relaxed:
            yield finding_at("determinism-relaxed", node)
        elif node in plan.padded:
            yield finding_at("mask-padded", node)
        elif node in executable.prepared.repairs:
            yield finding_at(executable.prepared.repairs[node], node)
    for built in executable.regions.values():
        yield from (finding_at(finding, node) for node, finding in built.sped_up)
    for node in plan.sized_by_data:
        if not node.origin.is_gradient and node not in plan.outside:
            yield finding_at("data-dependent-constant", node)
    for region in executable.regions:
        if region.colour.is_varying:
            computing = (n for n in region.nodes if n.dtypes and n.dtypes[0].is_floating)
            yield finding_at("varying-size", next(computing, region.nodes[0]))
            break


def _merged(findings: Iterable[Finding]) -> list[Finding]:
    counts = collections.Counter(findings)
    # What the user has put outside is one decision for each place, however many ops it has.
    chosen: dict[object, Finding] = {}
    for finding, count in counts.items():
        key = (finding.layer or finding.source) if finding.id == "user-outside" else finding
        first = chosen.get(key, dataclasses.replace(finding, count=0))
        if first.op in ("ReadVariableOp", "Cast", "Shape"):
            first = dataclasses.replace(first, op=finding.op)
        chosen[key] = dataclasses.replace(first, count=first.count + count)
    return list(chosen.values())


def _stages(
    executable: Executable, history: History, graph: Graph, depth: int, counted: set[Node]
) -> Iterator[Stage]:
    waiting: list[Node] = []

    def flush() -> Iterator[Stage]:
        if waiting:
            yield _stage(waiting, False, executable.prepared.devices[waiting[0]], depth, 0)
            waiting.clear()

    for unit in executable.plan.schedules[graph]:
        if isinstance(unit, RegionPlan):
            yield from flush()
            nodes = [node for node in unit.walk() if node.op not in _UNCOUNTED]
            tried = history.get(executable.regions[unit], UNTRIED)
            compilations = len(tried.approved)
            in_xla = bool(compilations) or not (tried.is_closed or tried.refused)
            yield _stage(nodes, in_xla, unit.colour.device, depth, compilations)
        elif all(body in executable.plan.schedules for body in unit.bodies):
            waiting += [unit] * (unit in counted)
            for body in unit.bodies:
                inner = list(_stages(executable, history, body, depth + 1, counted))
                if inner:
                    yield from flush()
                    yield from inner
        else:
            waiting += [node for node in within([unit]) if node in counted]
    yield from flush()


def _stage(nodes: list[Node], in_xla: bool, device: str, depth: int, compilations: int) -> Stage:
    def commonest(names: Iterable[str]) -> tuple[str, ...]:
        counts = collections.Counter(filter(None, names))
        return tuple(name for name, _ in counts.most_common(_MOST_NAMES))

    ops, layers = commonest(n.op for n in nodes), commonest(n.origin.layer for n in nodes)
    return Stage(
        in_xla, len(nodes), device.rpartition("device:")[2], ops, layers, depth, compilations
    )


def _layers(inside: list[Node], outside: list[Node]) -> tuple[LayerPlacement, ...]:
    in_xla = collections.Counter(node.origin.layer for node in inside)
    plain = collections.Counter(node.origin.layer for node in outside)
    first: dict[str, int] = {}
    for node in inside + outside:
        if node.origin.layer:
            first[node.origin.layer] = min(
                node.origin.serial, first.get(node.origin.layer, 1 << 62)
            )
    return tuple(
        LayerPlacement(n, in_xla[n], plain[n]) for n in sorted(first, key=first.__getitem__)
    )
