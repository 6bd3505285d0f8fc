"""Lowers a region's flag if XLA would put a NaN or an infinity into a variable or a result.

Checking every new weight and moment would double the optimizer's memory traffic. So the check
moves back through arithmetic in which XLA can make no NaN that plain would not, and lands on the
gradients.
"""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._graph import op_types
from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.ir import ARGUMENT, Graph, Node, Value
from keras_xla_guard._rewrite.checks import FINITE_CHECK
from keras_xla_guard._rewrite.context import Context, FiniteCheck
from keras_xla_guard._rewrite.finite_sums import assert_finite, edges_of_a_product
from keras_xla_guard._rewrite.hidden_nans import check_hidden_nans, loss_scaling_branches
from keras_xla_guard._rewrite.signs import Signs
from keras_xla_guard._rewrite.templates import splice

# From finite inputs these give a finite result, short of an overflow that plain has too. From any
# other input they give none, so checking their inputs raises no false alarm.
_SAFE = frozenset(
    """Abs Add AddN AddV2 BroadcastTo Cast EnsureShape ExpandDims Identity Mul Neg Reshape Square
    Squeeze Sub Tile Transpose""".split()
)
_GIVEN = ("ReadVariableOp", "Const")
_SMALLER_FACTORS = 8


def check_finite(graph: Graph, context: Context) -> None:
    wanted = context.requirements.finite
    if wanted is None:
        if context.requirements.ends_loops_at_nan:
            check_hidden_nans(graph, only_in_conditions=True)
        return
    # Loss scaling has tested the gradients that these apply.
    scaled = {
        each for node in loss_scaling_branches(graph) for b in node.bodies for each in b.graphs()
    }
    for inner in [each for each in graph.graphs() if each not in scaled]:
        is_outermost = inner is graph
        results = [graph.results[place] for place in wanted.results] if is_outermost else []
        trusts_arguments = is_outermost and wanted.trusts_inputs
        checker = _Checker(inner, wanted, trusts_arguments, bool(context.requirements.padded))
        for value in results:
            checker.cover(value, value.node)
        for node in [node for node in inner.nodes if op_types.writes_a_variable(node.op)]:
            checker.cover_write(node)
        checker.add_check(context.requirements.device_type)
    check_hidden_nans(graph)


class _Checker:
    def __init__(
        self, graph: Graph, wanted: FiniteCheck, trusts_arguments: bool, has_padding: bool
    ) -> None:
        self._has_padding = has_padding
        self._graph, self._wanted, self._trusts_arguments = graph, wanted, trusts_arguments
        self._signs, self._builder = Signs(graph), Builder(graph.nodes, rule=FINITE_CHECK)
        self._seen: set[Value] = set()
        self._checked: list[Value] = []

    def cover_write(self, write: Node) -> None:
        old = _accumulated(write)
        if old is not None and not self._signs_allowed(write):
            # Once a total is NaN, as that of a metric over missing values, it is NaN in plain too.
            if old.dtype == tf.resource:
                old = self._builder.value(
                    "ReadVariableOp", old, dtype=write.inputs[1].dtype, after=write.controls
                )
                old.node.shapes, write.controls = (
                    [write.inputs[0].shape],
                    [*write.controls, old.node],
                )
            self._checked += splice(self._builder, _unless_nan, [write.inputs[1], old])
        else:
            for value in write.inputs[1:]:
                self.cover(value, write)

    def cover(self, value: Value, sink: Node) -> None:
        """`sink` is the op that writes or makes `value`."""
        signs = self._signs_allowed(sink)
        if signs and value.dtype.is_floating:
            self._checked += splice(self._builder, _without_infinities, [value], signs)
            return
        pending = [value]
        while pending:
            value = pending.pop()
            if value not in self._seen and (value.dtype.is_floating or value.dtype.is_complex):
                self._seen.add(value)
                is_by_factors = self._is_checked_by_its_factors(value.node)
                edges = [] if is_by_factors else edges_of_a_product(self._builder, value)
                earlier = None if edges else self._covered_by(value.node)
                self._checked += (edges or [value]) if earlier is None else []
                pending += earlier or []

    def _is_checked_by_its_factors(self, node: Node) -> bool:
        return _is_an_outer_product(node) and not self._has_padding

    def _signs_allowed(self, sink: Node) -> tuple[int, ...]:
        return tuple(sign for sign in (-1, 1) if (sink.source, sign) in self._wanted.infinities)

    def _covered_by(self, node: Node) -> list[Value] | None:
        """The values whose check makes one of `node` needless, or None if there are none."""
        if self._is_given(node):
            return []
        # An embedding's gradient is far smaller before this op, which also drops any padding.
        if node.op == "UnsortedSegmentSum" and not self._has_padding:
            return node.inputs
        if self._is_checked_by_its_factors(node):
            return node.inputs
        if self._is_a_fork(node):
            return None
        if node.op in _SAFE or (node.op == "Sqrt" and self._signs.is_not_negative(node.inputs[0])):
            return node.inputs
        if node.op in ("RealDiv", "DivNoNan", "Rsqrt"):
            if all(self._is_given(value.node) for value in node.inputs):
                return []
            # XLA turns (a / b) / c into a / (b * c), which may underflow.
            is_chained = node.op != "Rsqrt" and "Div" in node.inputs[0].node.op
            divisor = node.inputs[-1]
            is_a_count = divisor.node.op == "Cast" and divisor.node.inputs[0].dtype.is_integer
            if not is_chained and is_a_count and node.origin.is_gradient:
                return node.inputs[:1]  # As in the gradient of a mean.
            if not is_chained and self._signs.is_positive(divisor):
                return node.inputs
        return None

    def _is_a_fork(self, node: Node) -> bool:
        """Whether going further back would put several checks of this size in place of one.

        In an optimizer the paths meet again, at the gradient. In a model they seldom do.
        """
        is_in_the_model = bool(node.origin.layers) or node.origin.is_gradient
        floats = (v for v in node.inputs if not v.dtype.is_integer)
        full = {v for v in floats if not self._is_given(v.node) and v.shape.rank != 0}
        return is_in_the_model and len(full) > 1

    def _is_given(self, node: Node) -> bool:
        """Whether plain has just the same value. A variable is checked where it is written."""
        if node.op in ("Identity", "Cast") and node.inputs[0].node.op in _GIVEN:
            return True
        return node.op in _GIVEN or (node.op == ARGUMENT and self._trusts_arguments)

    def add_check(self, device_type: str) -> None:
        if self._checked:
            assert_finite(self._builder, self._checked, device_type)
            self._graph.tidy()


def _is_an_outer_product(node: Node) -> bool:
    """A kernel's gradient for a small batch. Checked by its factors, it need not exist until the
    flag is known, so that XLA never holds the gradients of all kernels at once.
    """
    if node.op != "MatMul" or not node.origin.is_gradient or node.dtypes != [tf.float32]:
        return False
    *factors, product = (value.shape.num_elements() for value in (*node.inputs, Value(node)))
    return all([*factors, product]) and _SMALLER_FACTORS * sum(factors) <= product


def _accumulated(write: Node) -> Value | None:
    """For a write that adds to a scalar variable: that variable, or the value read from it."""
    handle, value = write.inputs[0], write.inputs[-1]
    if handle.shape.rank != 0 or not value.dtype.is_floating:
        return None
    if write.op == "AssignAddVariableOp":
        return handle
    terms = value.node.inputs if write.op == "AssignVariableOp" and value.node.op == "AddV2" else []
    return next(
        (v for v in terms if v.node.op == "ReadVariableOp" and v.node.inputs == [handle]), None
    )


def _unless_nan(new: tf.Tensor, old: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.math.is_nan(old), tf.zeros_like(new), new)


def _without_infinities(signs: tuple[int, ...], x: tf.Tensor) -> tf.Tensor:
    for sign in signs:
        x = tf.where(tf.equal(x, tf.cast(sign * float("inf"), x.dtype)), tf.zeros_like(x), x)
    return x
