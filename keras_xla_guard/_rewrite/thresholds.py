"""Finds the arithmetic on which a comparison, a floor or a bin's edge depends.

Data often sits exactly on such a threshold, so one rounding decides the side. Where the program
fixes plain's rounding, XLA has to round alike. After a product with weights, or a random draw, it
does not: there the order of the terms is the kernel's choice, and values seldom hit a threshold.
"""

from __future__ import annotations

import dataclasses
import enum
import math
import re
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from keras_xla_guard._diagnose.hazards import LARGEST_REWRITTEN_WINDOW
from keras_xla_guard._graph import op_types
from keras_xla_guard._graph.evaluate import static_value
from keras_xla_guard._graph.ir import LOOPS, VARIABLE_READS, Graph, Node, Value, written_handles

_COMPARISONS = frozenset("Equal Greater GreaterEqual Less LessEqual NotEqual".split())
_TO_WHOLE_NUMBERS = frozenset("Ceil Floor FloorDiv Rint Round Sign TruncateDiv".split())
# The result jumps where an input crosses an edge.
_JUMPS = _COMPARISONS.union(
    _TO_WHOLE_NUMBERS,
    """ApproximateEqual AsString Bitcast Bucketize FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars
    FakeQuantWithMinMaxVarsPerChannel FloorMod HistogramFixedWidth ListDiff LowerBound Mod
    NonMaxSuppressionV3 NonMaxSuppressionV4 NonMaxSuppressionV5 QuantizeAndDequantizeV2
    QuantizeAndDequantizeV3 QuantizeAndDequantizeV4 Range TruncateMod Unique UniqueV2
    UniqueWithCounts UpperBound Where""".split(),
)
# These choose between equal values, or between the slopes at a kink. Either choice is a fair one,
# so they get exact arithmetic where that is cheap, and move no op out of XLA.
_TIES = frozenset(
    """ArgMax ArgMin InTopKV2 LeakyReluGrad MaxPool3DGrad MaxPoolGrad MaxPoolGradV2 Relu6Grad
    ReluGrad TopKV2""".split()
)
# IEEE 754 fixes their results.
ARITHMETIC = frozenset(
    """Add AddN AddV2 BiasAdd Div DivNoNan Mul MulNoNan RealDiv Sqrt Square SquaredDifference
    Sub""".split()
)
_KEEP_WHOLE_NUMBERS = ARITHMETIC - {"Div", "DivNoNan", "RealDiv", "Sqrt"}
# The kernel chooses the order of their terms, which matters unless those are whole numbers.
_SUMS = re.compile(r"^(Sum|Mean|Prod|Cumsum|Cumprod|AvgPool(3D)?|\w*Segment(Sum|Prod)\w*)$")
_PRODUCTS = re.compile(r"MatMul|Conv|Einsum")
_DRAWS = re.compile(r"Random|TruncatedNormal|Multinomial")
# These move or select numbers, and round nothing.
_MOVES = re.compile(
    r"""(Abs|BatchToSpace\w*|BroadcastTo|CheckNumerics\w*|ClipByValue|ConcatV2|DepthToSpace|Diag\w*
    |Dynamic(Partition|Stitch)|EmptyTensorList|EnsureShape|ExpandDims|Extract\w+Patches|Fill
    |Gather\w*|Identity\w*|Matrix(BandPart|Diag\w*|SetDiag\w*)|(Max|Min)(imum)?|MaxPool(V2|3D)?
    |(Mirror)?Pad(V2)?|Neg|OneHot|Optional\w+|Pack|Ragged\w+|Relu6?|Reshape|ResizeNearestNeighbor
    |Reverse\w*|Roll|ScatterNd|\w*Segment(Max|Min)\w*|Select(V2)?|(Strided)?Slice|SpaceTo\w+
    |SparseToDense|SplitV?|Squeeze|StopGradient|TensorList\w+|TensorScatter(Update|Max|Min)|Tile
    |TopKV2|Transpose|Unique\w*|Unpack)$""",
    re.VERBOSE,
)
# Any kernel adds this many terms from left to right.
MOST_TERMS_IN_ORDER = 3


class _Source(enum.IntEnum):
    """What a number is computed from, by how much of its rounding the program fixes."""

    WHOLE_NUMBERS = enum.auto()
    DATA = enum.auto()
    # Training lets these drift from plain's, so no op leaves XLA for their sake.
    VARIABLES = enum.auto()
    # Exact if its terms are whole numbers, as when it counts.
    PRODUCT_OF_DATA = enum.auto()
    INEXACT = enum.auto()


@dataclasses.dataclass
class Thresholds:
    # The ops that XLA can round as plain does.
    exact: set[Node] = dataclasses.field(default_factory=set)
    # Those whose result only the plain kernel gives, such as a logarithm or a long sum.
    need_plain_kernel: set[Node] = dataclasses.field(default_factory=set)
    # Both kinds, and the ops that pass numbers between them.
    feeding: set[Node] = dataclasses.field(default_factory=set)


def find_thresholds(graph: Graph) -> Thresholds:
    found, sources = Thresholds(), _Sources(graph)
    pending = [each for node in graph.walk() for each in _edges(node, sources)]
    seen = set[tuple[Value, bool]]()
    while pending:
        value, is_jump = item = pending.pop()
        limit = _Source.PRODUCT_OF_DATA if is_jump else _Source.VARIABLES
        if item in seen or not _holds_floats(value) or sources[value] > limit:
            continue
        seen.add(item)
        node, earlier = value.node, sources.passed_from.get(value)
        if earlier is None:
            earlier = _note(node, is_jump, sources, found)
        pending += [(each, is_jump) for each in earlier]
    return found


def _edges(node: Node, sources: _Sources) -> Iterator[tuple[Value, bool]]:
    """The inputs that `node` holds against a threshold, and whether its result jumps there."""
    floats = [value for value in node.inputs if value.dtype.is_floating]
    is_cast = node.op == "Cast" and (node.dtypes[0].is_integer or node.dtypes[0].is_bool)
    if node.op in _TIES:
        is_gradient = node.op.endswith(("ReluGrad", "Relu6Grad"))
        yield from ((value, False) for value in (floats[1:] if is_gradient else floats[:1]))
    elif (node.op in _JUMPS or is_cast) and all(sources[v] < _Source.INEXACT for v in floats):
        is_jump = not node.origin.is_gradient and not _asks_if_a_sum_is_zero(node)
        yield from ((value, is_jump) for value in floats)


def _asks_if_a_sum_is_zero(node: Node) -> bool:
    """As ahead of a division by a total weight. No order of the terms changes the answer."""
    if node.op not in _COMPARISONS:
        return False
    return any(
        total.node.op in ("Sum", "Mean") and np.array_equal(static_value(other), 0)
        for total, other in (node.inputs, node.inputs[::-1])
    )


def _note(node: Node, is_jump: bool, sources: _Sources, found: Thresholds) -> list[Value]:
    """Enters one op ahead of a threshold, and returns the inputs whose rounding matters too."""
    if not node.inputs or node.is_stateful or _PRODUCTS.search(node.op):
        return []
    is_cast = node.op == "Cast" and node.inputs[0].dtype.is_floating
    if node.op in ARITHMETIC or is_cast:
        if sources[Value(node)] > _Source.WHOLE_NUMBERS:
            found.exact.add(node)
    elif not (
        _MOVES.match(node.op) or node.op in _JUMPS or not any(map(_holds_floats, node.inputs))
    ):
        is_sum = bool(_SUMS.match(node.op))
        is_fixed = sources[Value(node)] <= _Source.DATA or sources.is_of_settings(node)
        is_movable = is_fixed and node not in sources.in_loops
        if is_sum and _has_a_fixed_order(node, sources):
            found.exact.add(node)
        elif is_jump and is_movable:
            found.need_plain_kernel.add(node)
        elif node.op == "Mean":
            found.exact.add(node)
        elif not is_sum:
            return []
    found.feeding.add(node)
    return node.inputs


def _has_a_fixed_order(node: Node, sources: _Sources) -> bool:
    is_whole = sources[node.inputs[0]] is _Source.WHOLE_NUMBERS
    if node.op.startswith("AvgPool"):
        is_small = math.prod(node.attrs["ksize"].list.i) <= LARGEST_REWRITTEN_WINDOW
        return is_small and (is_whole or node.op == "AvgPool")
    return is_whole or short_axis(node) is not None


def short_axis(node: Node) -> int | None:
    """The axis of a sum or a mean, if it has only one, with few terms."""
    axes = static_value(node.inputs[1]) if node.op in ("Sum", "Mean") else None
    shape = node.inputs[0].shape
    if axes is None or axes.size != 1 or not shape.rank:
        return None
    return axes.item() if 0 < (shape[axes.item()] or 0) <= MOST_TERMS_IN_ORDER else None


def _holds_floats(value: Value) -> bool:
    return value.dtype.is_floating or value.dtype == tf.variant


class _Sources:
    """The source of each float in a graph, those in loops and branches included."""

    def __init__(self, root: Graph) -> None:
        self._sources: dict[Value, _Source] = {}
        # For a value that a loop, a branch or a variable hands on: those that it may be.
        self.passed_from: dict[Value, list[Value]] = {}
        # An op that leaves XLA takes its loop along, which costs more than a rounding is worth.
        self.in_loops: set[Node] = set()
        # What follows from constants, and from variables that the step only reads.
        self._settings: set[Node] = set()
        self._visit(root)

    def is_of_settings(self, node: Node) -> bool:
        """As the root of a stored variance is, or a fused normalization of data by stored ones."""
        is_inference = node.op.startswith("FusedBatchNorm") and not node.attrs["is_training"].b
        if is_inference and self[node.inputs[0]] <= _Source.DATA:
            return all(value.node in self._settings for value in node.inputs[1:])
        return node in self._settings

    def __getitem__(self, value: Value) -> _Source:
        return self._sources.get(value, _Source.DATA)

    def _visit(self, graph: Graph) -> None:
        written: dict[Value, list[Value]] = {}
        changing = written_handles(graph.nodes)
        for node in graph.nodes:
            is_read = node.op == "ReadVariableOp" and node.inputs[0] not in changing
            if is_read or (not node.is_stateful and self._settings.issuperset(node.producers)):
                self._settings.add(node)
            if node.bodies:
                self._enter(node)
            elif op_types.writes_a_variable(node.op):
                written.setdefault(node.inputs[0], []).extend(node.inputs[1:])
            elif any(map(_holds_floats, node.outputs)):
                self._sources.update(dict.fromkeys(node.outputs, self._source_of(node)))
        for node in graph.nodes:
            if node.op in VARIABLE_READS:
                self.passed_from[Value(node)] = written.get(node.inputs[0], [])

    def _enter(self, node: Node) -> None:
        passed = {
            Value(arg): [operand]
            for body in node.bodies
            for arg, operand in zip(body.args, node.operands, strict=True)
        }
        for output in node.outputs:
            bodies = node.bodies[1:] if node.op in LOOPS else node.bodies
            passed[output] = [body.results[output.port] for body in bodies]
            if node.op in LOOPS:
                for body in node.bodies:
                    passed[Value(body.args[output.port])] += passed[output]
                passed[output].append(node.inputs[output.port])
        self.passed_from.update(passed)
        if node.op in LOOPS and not node.origin.is_keras_loop():
            self.in_loops.update(inner for body in node.bodies for inner in body.walk())
        # A loop's state is as inexact as any iteration leaves it.
        while self._hand_on(passed):
            for body in node.bodies:
                self._visit(body)

    def _hand_on(self, passed: dict[Value, list[Value]]) -> bool:
        """Returns whether anything has changed."""
        before = [self._sources.get(value) for value in passed]
        for value, earlier in passed.items():
            known = (self[v] for v in earlier if v in self._sources or not v.node.inputs)
            self._sources[value] = max(known, default=_Source.DATA)
        return before != [self._sources[value] for value in passed]

    def _source_of(self, node: Node) -> _Source:
        op, floats = node.op, [self[value] for value in node.inputs if _holds_floats(value)]
        if op == "Const":
            content = static_value(Value(node))
            is_whole = content is not None and np.array_equal(content, np.round(content))
            return _Source.WHOLE_NUMBERS if is_whole else _Source.DATA
        if op in VARIABLE_READS:
            return _Source.VARIABLES
        if _DRAWS.search(op) or any(value.dtype.is_complex for value in node.inputs):
            return _Source.INEXACT
        if op in _TO_WHOLE_NUMBERS or op in ("ZerosLike", "OnesLike"):
            return _Source.WHOLE_NUMBERS
        if not floats:
            is_whole = op == "Cast" or _MOVES.match(op)
            return _Source.WHOLE_NUMBERS if is_whole else _Source.DATA
        worst = max(floats)
        if _MOVES.match(op):
            return self._source_of_moved(node, worst)
        if op in _KEEP_WHOLE_NUMBERS or op == "Cast":
            return worst
        if op in ARITHMETIC or op in _JUMPS or op.startswith(("Mean", "AvgPool")):
            return max(worst, _Source.DATA)
        if _SUMS.match(op):
            return worst
        if worst > _Source.DATA:
            is_fixed = self.is_of_settings(node) and not _PRODUCTS.search(op)
            return worst if is_fixed else _Source.INEXACT
        return _Source.PRODUCT_OF_DATA if _PRODUCTS.search(op) else _Source.DATA

    def _source_of_moved(self, node: Node, worst: _Source) -> _Source:
        """Exact numbers stay exact beside inexact ones. A constant does not count as one."""
        computed = [v for v in node.inputs if _holds_floats(v) and v.node.op != "Const"]
        is_mixed = any(_Source.WHOLE_NUMBERS < self[value] < worst for value in computed)
        is_joined = node.op in ("ConcatV2", "Pack", "Select", "SelectV2")
        return min(worst, _Source.VARIABLES) if is_mixed and is_joined else worst
