"""A quick look at a traced graph, for what must be known before its first step runs."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

from keras_xla_guard._compat import tf_internals

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_FUNCTION_ATTRS = {
    "While": ("cond", "body"),
    "If": ("then_branch", "else_branch"),
    "Case": ("branches",),
}


@dataclasses.dataclass(frozen=True)
class Scan:
    # How often each type of op occurs, those of nested functions included.
    op_counts: Mapping[str, int]
    # The types of the ops that draw from a seeded stream in their kernel.
    seeded_ops: frozenset[str]

    @property
    def size(self) -> int:
        return sum(self.op_counts.values())


def scan(graph: Any) -> Scan:
    seeded: set[str] = set()
    counts = _count_ops(graph, {}, seeded)
    return Scan(counts, frozenset(seeded))


def called_names(op: Any) -> list[str]:
    """The functions that a call, a loop or a branch runs."""
    if op.type in CALLS:
        return [op.get_attr("f").name]
    names = []
    for key in _FUNCTION_ATTRS.get(op.type.removeprefix("Stateless"), ()):
        value = op.get_attr(key)
        names += [each.name for each in (value if isinstance(value, list) else [value])]
    return names or [op.type] * (tf_internals.op_def(op.type) is None)


def _count_ops(
    graph: Any, by_function: dict[str, collections.Counter[str]], seeded: set[str]
) -> collections.Counter[str]:
    by_type = collections.defaultdict(list)
    for op in graph.get_operations():
        by_type[op.type].append(op)
    counts = collections.Counter({op_type: len(ops) for op_type, ops in by_type.items()})
    for op_type, ops in by_type.items():
        if is_seedable(op_type) and any(op.get_attr("seed") or op.get_attr("seed2") for op in ops):
            seeded.add(op_type)
        for op in ops if called_names(ops[0]) else ():
            for name in called_names(op):
                if name not in by_function:
                    inner = tf_internals.called_function(graph, name)
                    if inner is None:
                        raise LookupError(f"the function {name} is not in the graph")
                    by_function[name] = _count_ops(inner[0], by_function, seeded)
                counts.update(by_function[name])
    return counts


def is_seedable(op_type: str) -> bool:
    definition = tf_internals.op_def(op_type)
    return definition is not None and any(attr.name == "seed2" for attr in definition.attr)
