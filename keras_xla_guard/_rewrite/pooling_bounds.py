"""Rules out NaN in max pooling from the magnitudes of the images and weights that lead to it.

The rules that treat NaN as plain does make XLA store each activation and pooling, where it could
have run several layers as one kernel. They are not needed under an upper bound that is far from
overflow, which shows that no NaN came in, and that none can arise.
"""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.ir import Graph, Node, Value
from keras_xla_guard._graph.sizes import usual_element_count
from keras_xla_guard._rewrite.context import Context
from keras_xla_guard._rewrite.rules.activations import clamp_all_but_nan
from keras_xla_guard._rewrite.rules.pooling import start_from_the_lowest_number
from keras_xla_guard._rewrite.templates import require, splice

_RULES_FOR_NAN = (clamp_all_but_nan.__name__, start_from_the_lowest_number.__name__)
# Every bound is at least 1, and so also holds for the results of these.
_KEEP_THE_BOUND = frozenset(
    "Elu Identity MaxPool MaxPoolV2 Relu Relu6 Sigmoid Softsign Tanh".split()
)
_SUMS, _PRODUCTS = ("AddV2", "BiasAdd", "Sub"), ("Conv2D", "Mul")
# Each product loosens the bound, which after too many might overflow on ordinary values.
_MOST_PRODUCTS = 8
# It leaves room for rounding, and for the larger sums inside a fast convolution.
_LARGEST_BOUND = 1e34


class _Link(NamedTuple):
    """An op on the way to a pooling."""

    node: Node
    images: Value
    weights: Value | None = None


def bound_pooled_values(graph: Graph, context: Context) -> None:
    # A gradient needs the activations stored anyway, and padded rows may hold anything.
    if context.requirements.padded or any(node.origin.is_gradient for node in graph.walk()):
        return
    for inner in graph.graphs():
        bounds: dict[Value, Value] = {}
        for pooling in list(filter(_checks_its_windows, inner.nodes)):
            chain = _chain_to(pooling.inputs[0])
            if chain and _is_cheaper(chain, pooling, bounds):
                builder = Builder(inner.nodes, pooling, rule=bound_pooled_values.__name__)
                splice(builder, _require_no_overflow, [_bound_after(chain, builder, bounds)])
                for node in [pooling, *(link.node for link in chain)]:
                    if node.rewrite and node.rewrite.rule in _RULES_FOR_NAN:
                        node.rewrite = None
        if bounds:
            inner.tidy()


def _checks_its_windows(node: Node) -> bool:
    rule = node.rewrite and node.rewrite.rule
    return rule == start_from_the_lowest_number.__name__ and node.dtypes[0] == tf.float32


def _chain_to(value: Value) -> list[_Link]:
    """The ops that make `value` from one tensor of images, in order. Empty if they are too many."""
    chain = []
    while (link := _link_at(value.node)) is not None:
        chain.append(link)
        value = link.images
    products = sum(link.node.op in _PRODUCTS for link in chain)
    return chain[::-1] if products <= _MOST_PRODUCTS else []


def _link_at(node: Node) -> _Link | None:
    if node.op in _KEEP_THE_BOUND:
        return _Link(node, node.inputs[0])
    if node.op in _SUMS + _PRODUCTS:
        first, second = node.inputs
        if node.op == "Conv2D" or _is_per_channel(second):
            return _Link(node, first, second)
        if _is_per_channel(first):
            return _Link(node, second, first)
    return None


def _is_per_channel(value: Value) -> bool:
    return value.shape.is_fully_defined() and all(size == 1 for size in value.shape.as_list()[:-1])


def _is_cheaper(chain: list[_Link], pooling: Node, bounds: dict[Value, Value]) -> bool:
    """Whether the bound reads less than the pooling's own check, beside what others have read."""
    read = [link.weights for link in chain if link.weights and Value(link.node) not in bounds]
    read += [] if chain[0].images in bounds else [chain[0].images]
    if any(value.shape.rank is None for value in read):
        return False
    return sum(map(usual_element_count, read)) < usual_element_count(pooling.inputs[0])


def _bound_after(chain: list[_Link], builder: Builder, bounds: dict[Value, Value]) -> Value:
    if chain[0].images not in bounds:
        (bounds[chain[0].images],) = splice(builder, _largest_channel_sum, [chain[0].images])
    for node, images, weights in chain:
        if Value(node) not in bounds:
            bound = bounds[images]
            if weights is not None:
                (other,) = splice(builder, _largest_channel_sum, [weights])
                bound = builder.value("AddV2" if node.op in _SUMS else "Mul", bound, other)
            bounds[Value(node)] = bound
    return bounds[Value(chain[-1].node)]


def _largest_channel_sum(x: tf.Tensor) -> tf.Tensor:
    """It bounds each element, and for a kernel also how much a convolution can magnify."""
    sums = tf.reduce_sum(tf.abs(x), list(range(x.shape.rank - 1)))
    # A maximum may drop a NaN, so one is added back.
    return tf.maximum(tf.reduce_max(sums), 1.0) + tf.reduce_sum(sums * 0)


def _require_no_overflow(bound: tf.Tensor) -> None:
    require(bound < _LARGEST_BOUND)
