"""What running an op can do, besides computing its outputs."""

from __future__ import annotations

from keras_xla_guard._compat import tf_internals
from keras_xla_guard._graph.ir import BRANCHES, LOOPS, VARIABLE_READS, Node, within
from keras_xla_guard._graph.op_types import (
    PYTHON_CALLS,
    is_collective,
    is_pipeline,
    writes_a_variable,
)

_CHECKS = frozenset({"Assert", "CheckNumerics", "CheckNumericsV2"})
_TABLE_READS = frozenset({"LookupTableFindV2", "LookupTableSizeV2"})


def can_observe_order(op: str) -> bool:
    """Whether such an op, as a lock or a callback, can tell when a variable changes."""
    definition = tf_internals.op_def(op)
    if definition is None or op in LOOPS or op in BRANCHES or op == "StatefulPartitionedCall":
        return False
    if op in VARIABLE_READS or op in _CHECKS or op in _TABLE_READS or op == "VarHandleOp":
        return False
    if writes_a_variable(op) or is_pipeline(op) or is_collective(op):
        return False
    return definition.is_stateful and all(attr.name != "seed2" for attr in definition.attr)


def is_harmless(node: Node) -> bool:
    """Whether running it once more would change nothing. It may read state, and may raise."""
    if node.bodies:
        return all(is_harmless(inner) for inner in within([node]) if not inner.bodies)
    if node.op in PYTHON_CALLS or is_pipeline(node.op) or is_collective(node.op):
        return False
    return not node.has_effect or node.op in _CHECKS or node.op in _TABLE_READS


def orders_arithmetic(earlier: Node, later: Node) -> bool:
    """Whether such a control edge is the user's. TensorFlow's own lead from stateful ops."""
    pure = [
        node for node in (earlier, later) if node.inputs and not (node.is_stateful or node.bodies)
    ]
    are_floats = len(pure) == 2 and all(node.dtypes and node.dtypes[0].is_floating for node in pure)
    return are_floats and later.inputs[0].dtype.is_floating
