"""Pads sizes that depend on the data to a fixed bound, and keeps the padding out of results."""

from __future__ import annotations

from collections.abc import Collection

from keras_xla_guard._graph.ir import Graph, Node
from keras_xla_guard._rewrite.padding import (  # noqa: F401  (they register their handlers)
    buckets,
    indexing,
    reductions,
    rowwise,
    shapes,
    sources,
)
from keras_xla_guard._rewrite.padding.walk import Group, Walk


def pad(graph: Graph, padded: Collection[Node]) -> None:
    """Pad from the ops in `padded`, all of whose groups `padding_groups` has accepted."""
    Walk(graph, lambda node: node.source in padded).commit()


def padding_groups(graph: Graph, candidates: Collection[Node]) -> list[Group]:
    """What padding from `candidates` would touch. Each group is padded whole or not at all."""
    return Walk(graph, lambda node: node in candidates).groups()
