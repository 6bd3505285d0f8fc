"""A rough measure of how much of a region is worth compiling."""

from __future__ import annotations

import re
from collections.abc import Iterable

from keras_xla_guard._graph.ir import Node
from keras_xla_guard._graph.knowledge import LARGEST_SIZE_VECTOR, Knowledge

_HEAVY = re.compile(r"MatMul|Conv|Einsum")
# Ops that only move data, which XLA makes no faster on their own.
_PLUMBING = frozenset(
    """Assert BroadcastTo Cast ConcatV2 Const EnsureShape ExpandDims Fill GatherV2 Identity
    IdentityN If Pack ReadVariableOp Reshape Slice Squeeze StatelessIf StopGradient StridedSlice
    Transpose Unpack""".split()
)


def is_heavy(node: Node) -> bool:
    return bool(_HEAVY.search(node.op))


def work_in(nodes: Iterable[Node], knowledge: Knowledge) -> int:
    """How many of `nodes` compute something from data."""
    return sum(node.op not in _PLUMBING and not _is_bookkeeping(node, knowledge) for node in nodes)


def _is_bookkeeping(node: Node, knowledge: Knowledge) -> bool:
    if node.is_stateful or node.bodies:
        return False
    if all(value in knowledge for value in node.outputs):
        return True
    if any(
        value.dtype.is_floating or value.dtype.is_complex for value in node.inputs + node.outputs
    ):
        return False
    counts = [value.shape.num_elements() for value in node.outputs]
    return all(count is not None and count <= LARGEST_SIZE_VECTOR for count in counts)
