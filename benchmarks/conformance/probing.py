"""Runs one probe on all its batches."""

from __future__ import annotations

import collections
import dataclasses
import enum
import re
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from benchmarks.conformance.batches import MILD, Batch, batches
from benchmarks.conformance.case import Probe
from benchmarks.conformance.comparison import Comparison, Difference
from benchmarks.conformance.explained import explain
from benchmarks.conformance.forms import PlainForm, XlaForm

# How TensorFlow says, as it traces or runs an op, that it lacks a type or a gradient.
_NOT_IN_PLAIN = re.compile(
    "not in list of allowed values|No OpKernel was registered|No registered '.*' OpKernel"
    "|Could not find device for node|[Nn]o gradient defined|gradient registry has no entry"
    "|Gradient explicitly disabled",
)


class Status(enum.Enum):
    COMPARED = enum.auto()
    # Plain TensorFlow lacks the op in this type, or its gradient.
    NOT_IN_PLAIN = enum.auto()
    # Its op stays outside XLA, or it has none, as the gradient of an addition.
    NO_REGION = enum.auto()
    # XLA does not compile it, on which the guard moves the op outside.
    REFUSED = enum.auto()


@dataclasses.dataclass
class Result:
    status: Status
    # The types of the ops in its graph, of those outside XLA, and of those that have a rule.
    ops: set[str] = dataclasses.field(default_factory=set)
    outside: set[str] = dataclasses.field(default_factory=set)
    rewritten: set[str] = dataclasses.field(default_factory=set)
    # How many batches ran in XLA, and how many of each kind failed a condition.
    compared: int = 0
    held_back: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    # The names of the explanations that it needed.
    explained: set[str] = dataclasses.field(default_factory=set)
    # For each kind of batch with an unexplained difference, an example.
    unexplained: dict[str, str] = dataclasses.field(default_factory=dict)


def run_probe(probe: Probe, form: Callable[[PlainForm], XlaForm] = XlaForm) -> Result:
    try:
        plain = PlainForm(probe)
        if not plain(next(batches(plain.inputs, plain.incoming)).arrays):
            return Result(Status.NOT_IN_PLAIN)
    except (TypeError, ValueError, LookupError, tf.errors.OpError) as error:
        if _NOT_IN_PLAIN.search(str(error)):
            return Result(Status.NOT_IN_PLAIN)
        raise
    xla, comparison = form(plain), Comparison(probe, plain)
    result = Result(Status.COMPARED, _op_types(plain), xla.outside, xla.rewritten)
    if xla.broken_rules:
        result.unexplained[MILD] = xla.broken_rules[0]
    if not xla.has_regions:
        return dataclasses.replace(result, status=Status.NO_REGION)
    if not _compiles(xla, plain):
        return dataclasses.replace(result, status=Status.REFUSED, outside=set(probe.case.ops))
    with np.errstate(all="ignore"):
        for batch in batches(plain.inputs, plain.incoming):
            _run_batch(batch, plain, xla, comparison, result)
    if MILD in result.held_back:
        result.unexplained[MILD] = "a condition fails on ordinary values"
    return result


def _compiles(xla: XlaForm, plain: PlainForm) -> bool:
    try:
        xla(next(batches(plain.inputs, plain.incoming)).arrays)
    except tf.errors.OpError:
        return False
    return True


def _run_batch(
    batch: Batch, plain: PlainForm, xla: XlaForm, comparison: Comparison, result: Result
) -> None:
    try:
        actual = xla(batch.arrays)
    except tf.errors.OpError:
        actual = None  # An op outside XLA has raised, as it does in plain.
    if actual is None:
        result.held_back[batch.kind] += 1
        return
    result.compared += 1
    try:
        expected = plain(batch.arrays)
    except tf.errors.OpError as error:
        message = error.message.partition("\t [[")[0].strip().splitlines()[-1]
        result.unexplained.setdefault(batch.kind, f"only plain raises: {message:.100}")
        return
    if [each.shape for each in actual] != [each.shape for each in expected]:
        result.unexplained.setdefault(batch.kind, "the shapes differ")
        return
    for difference in comparison.differences(batch, expected, actual):
        names, rest = explain(difference)
        result.explained |= names
        if rest.any():
            result.unexplained.setdefault(batch.kind, _example(difference, rest))


def _example(difference: Difference, where: np.ndarray) -> str:
    index = tuple(np.argwhere(where)[0])
    alike = [each for each in difference.batch.arrays if each.shape in (where.shape, ())]
    given = ", ".join(f"{each[index if each.shape else ()].item():.9g}" for each in alike)
    plain, xla = difference.plain[index].item(), difference.xla[index].item()
    return f"plain {plain:.9g}, XLA {xla:.9g}" + f" at ({given})" * bool(given)


def _op_types(plain: PlainForm) -> set[str]:
    graph = plain.traced.graph.as_graph_def()
    bodies = (node for function in graph.library.function for node in function.node_def)
    return {node.op for node in (*graph.node, *bodies)}
