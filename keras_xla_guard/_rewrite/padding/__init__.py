"""Pads sizes that depend on the data to a fixed bound, and keeps the padding out of results."""

from __future__ import annotations

from collections.abc import Collection

from keras_xla_guard._graph.ir import Graph, Node
from keras_xla_guard._rewrite.context import Context
from keras_xla_guard._rewrite.padding import (  # noqa: F401  (they register their handlers)
    buckets,
    indexing,
    reductions,
    rowwise,
    shapes,
    sources,
)
from keras_xla_guard._rewrite.padding.walk import Group, Walk


def pad_sizes(graph: Graph, context: Context) -> None:
    """Pad from the ops that the plan names, all of whose groups `padding_groups` has accepted."""
    padded = context.requirements.padded
    for inner in list(graph.graphs()):
        if any(node.source in padded for node in inner.nodes):
            Walk(inner, lambda node: node.source in padded).commit()
    for node in graph.walk():
        node.bucket = None


def padding_groups(graph: Graph, candidates: Collection[Node]) -> list[Group]:
    """What padding from `candidates` would touch. Each group is padded whole or not at all."""
    return Walk(graph, lambda node: node in candidates).groups()
