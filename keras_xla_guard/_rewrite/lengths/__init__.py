"""Makes one graph serve every length up to a bucket, along any axes.

The graph runs as it is on padded inputs, so its shapes are those of the bucket, and XLA knows them.
Each true tensor is the leading corner of its padded one, and the rest may hold anything. Handlers
add what keeps that so: they fill the padding before an op combines positions, and move the true
part where an op has misplaced it. The true sizes come from the host, as one more argument.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from keras_xla_guard._graph.ir import Graph
from keras_xla_guard._rewrite.lengths import (  # noqa: F401  (they register their handlers)
    combining,
    control_flow,
    indexing,
    pointwise,
    shapes,
    slicing,
    windows,
)
from keras_xla_guard._rewrite.lengths.sizes import Axes, Sizes
from keras_xla_guard._rewrite.lengths.walk import Walk


@dataclasses.dataclass(frozen=True)
class Padded:
    # Its results are zero in their padding.
    graph: Graph
    result_axes: list[Axes | None]


def pad_lengths(graph: Graph, sizes: Sizes, open_axes: Mapping[int, Axes], place: int) -> Padded:
    """`open_axes` has those of some arguments, by position. Raises `Declined` with the reason.

    The new graph takes the `Sizes.shortfalls` as its argument number `place`.
    """
    graph = graph.copy()
    axes = Walk(graph, sizes).run(open_axes, place)
    # Like an imported graph, it is the source of all that is made of it.
    for number, node in enumerate(graph.walk()):
        node.id, node.copied_from = number, None
    return Padded(graph, axes)
