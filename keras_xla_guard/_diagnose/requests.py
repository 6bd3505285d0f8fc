"""The ops that the user has asked to keep outside XLA."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from keras_xla_guard._diagnose.obstacles import Exclusion, Obstacle, Unreported
from keras_xla_guard._graph.ir import Graph, Node
from keras_xla_guard._trace.markers import INSIDE, OUTSIDE


def requested_outside(
    graph: Graph, entries: Sequence[Any], only_marked: bool = False
) -> tuple[dict[Node, Exclusion], set[str]]:
    """Returns those ops, and the names of the entries that matched any.

    With `only_marked`, the graph is the user's own `tf.function`, and only the guarded
    functions that it calls may be compiled.
    """
    wanted = {entry if isinstance(entry, str) else id(entry): name_of(entry) for entry in entries}
    found: dict[Node, Exclusion] = {}
    matched: set[str] = set()
    for node in graph.walk():
        origin = node.origin
        if node.op == "Const":
            continue
        keys: list[Any] = []
        if wanted:
            keys = [node.op, getattr(origin.op, "type", None)]
            keys += [key for layer in origin.layers for key in (layer.name, layer.identity)]
        names = {wanted[key] for key in keys if key in wanted}
        matched |= names
        if only_marked and INSIDE not in origin.path:
            found[node] = Unreported.UNGUARDED
        elif names or OUTSIDE in origin.path:
            found[node] = Obstacle("user-outside")
    return found, matched


def name_of(entry: Any) -> str:
    return entry if isinstance(entry, str) else entry.name
