"""Which values are positive by their form, so that no rounding can make them otherwise."""

from __future__ import annotations

import numpy as np

from keras_xla_guard._graph.evaluate import static_value
from keras_xla_guard._graph.ir import Graph, Node, Value, written_handles

# Ops whose results are elements of their first input, or sums of those.
_KEEP_SIGNS = frozenset(
    """BroadcastTo Cast ExpandDims GatherV2 Identity Mean Reshape Squeeze Sum Transpose
    UnsortedSegmentSum""".split()
)
_DEEPEST = 12


class Signs:
    """What a variable holds as a region starts counts as not negative. If it is negative, XLA
    and the plain kernels agree that it is, and take the same root of it."""

    def __init__(self, graph: Graph) -> None:
        self._writers: dict[Value, list[Node]] = {}
        for node in graph.nodes:
            for handle in written_handles([node]):
                self._writers.setdefault(handle, []).append(node)

    def is_positive(self, value: Value) -> bool:
        """Whether it is at least some positive constant."""
        op, inputs = value.node.op, value.node.inputs
        if op == "Sqrt":
            return self.is_positive(inputs[0])
        if op in ("Add", "AddV2"):
            orders = (inputs, inputs[::-1])
            return any(self.is_positive(a) and self.is_not_negative(b) for a, b in orders)
        if op == "Maximum":
            return any(map(self.is_positive, inputs))
        return _is_constant_within(value, np.finfo(np.float32).tiny, np.inf)

    def is_not_negative(
        self, value: Value, assumed: frozenset[Value] = frozenset(), depth: int = 0
    ) -> bool:
        op, inputs = value.node.op, value.node.inputs
        if depth > _DEEPEST:
            return False
        if op in ("Square", "Abs", "Sqrt", "Exp") or (op == "Mul" and inputs[0] == inputs[1]):
            return True
        if op == "ReadVariableOp":
            writers = () if inputs[0] in assumed else self._writers.get(inputs[0], ())
            return all(self._keeps_sign(each, assumed | {inputs[0]}, depth + 1) for each in writers)
        signs = (self.is_not_negative(each, assumed, depth + 1) for each in inputs)
        if op in ("Add", "AddV2", "AddN", "Mul"):
            return all(signs)
        if op == "Maximum":
            return any(signs)
        return next(signs) if op in _KEEP_SIGNS else _is_constant_within(value, 0, np.inf)

    def _keeps_sign(self, write: Node, assumed: frozenset[Value], depth: int) -> bool:
        if write.op not in ("AssignVariableOp", "AssignAddVariableOp"):
            return False
        handle, value = write.inputs
        if self.is_not_negative(value, assumed, depth):
            return True
        # A moving average, as Keras writes it: v += (target - v) * rate.
        factors = value.node.inputs if value.node.op == "Mul" and "Add" in write.op else []
        for gap, rate in (factors, factors[::-1]) if factors else ():
            if gap.node.op == "Sub" and _is_constant_within(rate, 0, 1):
                target, old = gap.node.inputs
                is_own = old.node.op == "ReadVariableOp" and old.node.inputs == [handle]
                return is_own and self.is_not_negative(target, assumed, depth)
        return False


def _is_constant_within(value: Value, least: float, most: float) -> bool:
    content = static_value(value) if value.dtype.is_floating else None
    return content is not None and bool(np.all((content >= least) & (content <= most)))
