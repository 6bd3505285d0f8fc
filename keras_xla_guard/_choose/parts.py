"""Cuts a step into parts whose temporaries the C library will keep between steps.

XLA takes one block for all the temporaries of a region. Past 32 MiB, glibc maps that block afresh
for each step, and the page faults can take as long as the arithmetic.
"""

from __future__ import annotations

import math

from keras_xla_guard._graph.ir import Node
from keras_xla_guard._partition.work import is_heavy
from keras_xla_guard._rewrite.prepare import Prepared

# Counted in results of heavy ops, which XLA cannot fuse away. Other temporaries come on top.
_PART_BYTES = 14 << 20
_MOST_PARTS = 12
_USUAL_SIZE = 32


def later_parts(prepared: Prepared) -> dict[Node, int]:
    """For each heavy op, how many parts follow its own. Empty where cutting will not help."""
    sizes = {node: _bytes(node) for node in prepared.graph.nodes if is_heavy(node)}
    left = total = sum(sizes.values())
    parts = math.ceil(total / _PART_BYTES)
    if prepared.target.device_type != "CPU" or not 2 <= parts <= _MOST_PARTS:
        return {}
    following = {}
    for node, size in sizes.items():
        left -= size
        following[node] = min(left * parts // total, parts - 1)
    return following


def _bytes(node: Node) -> int:
    if not node.shapes or node.shapes[0].rank is None:
        return 0
    sizes = (_USUAL_SIZE if size is None else size for size in node.shapes[0])
    return math.prod(sizes) * node.dtypes[0].size
