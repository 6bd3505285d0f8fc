"""Finds where a NaN would change a step and leave no trace in its floats.

It may skip an update, keep a loop from ending, or turn into an integer. The finite check covers
these places too.
"""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.ir import BRANCHES, LOOPS, Graph, Node, Value, data_ancestors
from keras_xla_guard._rewrite.checks import FINITE_CHECK
from keras_xla_guard._rewrite.templates import splice

_TESTS = ("IsFinite", "IsNan", "IsInf")
_COMPARISONS = ("Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual")
# From finite inputs, only these give a NaN that a little rounding could have spared.
_DOMAIN_EDGES = frozenset("Acos Acosh Asin Atanh Log Log1p Pow Rsqrt Sqrt".split())
_AS_IN_PLAIN = ("ReadVariableOp", "Const")


def check_hidden_nans(graph: Graph, only_in_conditions: bool = False) -> bool:
    """Adds an assertion for each such place, and returns whether there are any."""
    conditions = {node.bodies[0] for node in graph.walk() if node.op in LOOPS}
    has_any, scaling = False, loss_scaling_branches(graph)
    for inner in list(graph.graphs()):
        builder = Builder(inner.nodes, rule=FINITE_CHECK)
        tested = [] if only_in_conditions else _tested(inner, scaling)
        not_nan = [] if only_in_conditions else _made_whole(inner)
        not_nan += _compared(inner) if inner in conditions else []
        if tested or not_nan:
            passes = [splice(builder, _is_finite, [each])[0] for each in dict.fromkeys(tested)]
            passes += [splice(builder, _has_no_nan, [each])[0] for each in dict.fromkeys(not_nan)]
            builder.node("Assert", splice(builder, _all, passes)[0], [builder.constant(0)])
            inner.tidy()
            has_any = True
    return has_any


def _is_computed(value: Value) -> bool:
    return value.dtype.is_floating and bool(value.node.inputs) and value.node.op not in _AS_IN_PLAIN


def _deciding(predicates: list[Value]) -> list[Node]:
    """The logic behind `predicates`, back to the ops that look at floats."""
    return data_ancestors(
        (value.node for value in predicates),
        lambda node: not any(value.dtype.is_floating for value in node.inputs),
    )


def tests_scaled_gradients(node: Node) -> bool:
    return node.op == "IsFinite" and node.origin.made_in("loss_scale_optimizer.py")


def loss_scaling_branches(graph: Graph) -> set[Node]:
    """Those by which Keras skips a step. Where float16 overflows, that is routine."""
    branches = [node for node in graph.walk() if node.op in BRANCHES]
    if not branches or not any(tf.float16 in node.dtypes for node in graph.walk()):
        return set()
    return {
        each for each in branches if any(map(tests_scaled_gradients, _deciding(each.inputs[:1])))
    }


def _tested(graph: Graph, but_for: set[Node]) -> list[Value]:
    """As a step may test its gradients, to decide whether to apply them."""
    branches = (node for node in graph.nodes if node.op in BRANCHES and node not in but_for)
    deciding = _deciding([node.inputs[0] for node in branches])
    return [n.inputs[0] for n in deciding if n.op in _TESTS and _is_computed(n.inputs[0])]


def _compared(condition: Graph) -> list[Value]:
    comparisons = (node for node in _deciding(condition.results) if node.op in _COMPARISONS)
    operands = (value for node in comparisons for value in node.inputs)
    return [value for value in operands if value.dtype.is_floating and value.node.op != "Const"]


def _made_whole(graph: Graph) -> list[Value]:
    """Roots and logarithms that go straight into an integer or a truth value."""
    found = []
    for node in graph.nodes:
        if node.op in ("Cast", "ArgMax", "ArgMin", *_COMPARISONS) and _drops_floats(node):
            pointwise = data_ancestors(node.producers, _passes_nans_on)
            found += [Value(each) for each in pointwise if each.op in _DOMAIN_EDGES]
    return [value for value in found if value.dtype.is_floating]


def _drops_floats(node: Node) -> bool:
    return node.inputs[0].dtype.is_floating and not node.dtypes[0].is_floating


def _passes_nans_on(node: Node) -> bool:
    is_scaled = node.op in ("Mul", "RealDiv", "AddV2", "Sub") and any(
        value.node.op == "Const" for value in node.inputs
    )
    return is_scaled or node.op in ("Abs", "Ceil", "Floor", "Identity", "Neg", "Reshape", "Round")


def _is_finite(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_all(tf.math.is_finite(x))


def _has_no_nan(x: tf.Tensor) -> tf.Tensor:
    return ~tf.reduce_any(tf.math.is_nan(x))


def _all(*passes: tf.Tensor) -> tf.Tensor:
    return tf.reduce_all(passes)
