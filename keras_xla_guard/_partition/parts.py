"""Cuts a step into parts whose temporaries the C library will keep between steps.

XLA takes one block for all the temporaries of a region. Past 32 MiB, glibc maps that block afresh
for each step, and the page faults can take as long as the arithmetic.
"""

from __future__ import annotations

import math

from keras_xla_guard._graph.ir import Node
from keras_xla_guard._graph.sizes import usual_element_count
from keras_xla_guard._partition.work import is_heavy
from keras_xla_guard._rewrite.prepare import Prepared

# Counted in results of heavy ops, which XLA cannot fuse away. Other temporaries come on top.
_PART_BYTES = 14 << 20
_MOST_PARTS = 12


def later_parts(prepared: Prepared) -> dict[Node, int]:
    """For each heavy op, how many parts follow its own. Empty where cutting will not help."""
    # Only a gradient keeps many results alive at once. Otherwise XLA reuses their memory.
    if not any(node.origin.is_gradient for node in prepared.graph.nodes):
        return {}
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
    return sum(usual_element_count(value) * value.dtype.size for value in node.outputs[:1])
