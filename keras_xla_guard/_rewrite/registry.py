"""How a rewrite rule is declared, and how one is chosen for an op.

A rule is a function from an op's inputs to its outputs, written in ordinary TensorFlow.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import importlib
import pkgutil
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from keras_xla_guard._compat import attributes, tf_internals
from keras_xla_guard._diagnose.obstacles import Obstacle
from keras_xla_guard._graph import attrs as attr_codec
from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.evaluate import static_value
from keras_xla_guard._graph.ir import Graph, Node, Value
from keras_xla_guard._graph.knowledge import Knowledge
from keras_xla_guard._rewrite.parameters import seed_places
from keras_xla_guard._rewrite.templates import Declined, Operand, splice, template

_LARGEST_CONSTANT = 16
RuleFunction = TypeVar("RuleFunction", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Site:
    """An op in its graph, as a rule's `when` sees it."""

    node: Node
    device_type: str
    obstacle: Obstacle | None
    knowledge: Knowledge


@dataclasses.dataclass(frozen=True)
class Op:
    """The op that a rule replaces. It is the rule's first argument."""

    type: str
    device_type: str
    # What the rule's `when` returned.
    facts: Hashable
    encoded_attrs: tuple[tuple[str, bytes], ...]

    def attr(self, name: str, default: Any = None) -> Any:
        attrs = self._attrs()
        return attr_codec.decode(attrs[name]) if name in attrs else default

    def keep(self, *inputs: tf.Tensor) -> list[tf.Tensor]:
        """The op itself, on `inputs`."""
        graph = tf.compat.v1.get_default_graph()
        return tf_internals.create_op(graph, self.type, list(inputs), self._attrs()).outputs

    def _attrs(self) -> dict[str, Any]:
        parse = type(tf_internals.attr_value()).FromString
        return {name: parse(encoded) for name, encoded in self.encoded_attrs}


@dataclasses.dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    finding: str
    when: Callable[[Site], Hashable]
    sizes: Callable[[Site, Builder], list[Value]] | None
    is_for_speed: bool = False


@dataclasses.dataclass(frozen=True)
class Match:
    rule: Rule
    graph: Graph
    # Values that the graph takes after the op's own inputs, and the nodes that compute them.
    sizes: list[Value]
    size_nodes: list[Node]


_RULES: dict[str, list[Rule]] = collections.defaultdict(list)


def is_blocked(site: Site) -> bool:
    return site.obstacle is not None


def rule(
    *op_types: str,
    finding: str = "op-rewritten",
    when: Callable[[Site], Hashable] = is_blocked,
    sizes: Callable[[Site, Builder], list[Value]] | None = None,
    comes_first: bool = False,
    is_for_speed: bool = False,
) -> Callable[[RuleFunction], RuleFunction]:
    """Declare a rule for `op_types`.

    Args:
        finding: The id under which it is reported; empty if it is not worth a word.
        when: Whether it applies. By default, wherever XLA cannot take the op as it is.
        sizes: Gives values that the rule needs at compile time, as its last arguments.
        comes_first: Whether it goes before the other rules for the same op.
        is_for_speed: Whether it is raced against XLA's own kernel, with the speed passes.
    """

    def register(function: RuleFunction) -> RuleFunction:
        for op_type in op_types:
            place = 0 if comes_first else len(_RULES[op_type])
            _RULES[op_type].insert(place, Rule(function, finding, when, sizes, is_for_speed))
        return function

    return register


def computed_by(function: Callable[..., Any]) -> Callable[[Site, Builder], list[Value]]:
    """For `sizes`: run `function` on the op's inputs, ahead of its region. It must never raise."""
    return lambda site, builder: splice(builder, function, site.node.inputs)


def require_constant(tensor: tf.Tensor, what: str) -> Any:
    content = tf.get_static_value(tensor)
    if content is None:
        raise Declined(f"{what} is not a constant")
    return np.asarray(content).tolist()


def require_rank(tensor: tf.Tensor) -> int:
    if tensor.shape.rank is None:
        raise Declined("the rank of its input is not known")
    return tensor.shape.rank


def find_rewrite(site: Site) -> Match | None:
    """The first rule that applies and accepts. Raises `Declined` if all that apply decline."""
    _load_rules()
    declined = None
    for candidate in _RULES.get(site.node.op, ()):
        facts = candidate.when(site)
        if facts:
            try:
                return _instantiate(candidate, site, facts)
            except Declined as reason:
                declined = reason
    if declined is not None:
        raise declined
    return None


def _instantiate(candidate: Rule, site: Site, facts: Hashable) -> Match:
    node, builder = site.node, Builder([], site.node)
    sizes = candidate.sizes(site, builder) if candidate.sizes else []
    attrs = sorted((name, attr.SerializeToString()) for name, attr in node.attrs.items())
    op = Op(
        node.op, site.device_type, facts, tuple(a for a in attrs if not attributes.is_private(a[0]))
    )
    # A seed stays an input of the rewrite, so that a later pass can make it a parameter.
    seeds = seed_places(node)
    operands = tuple(
        Operand.of(value, None if place in seeds else _small_constant(value))
        for place, value in enumerate(node.inputs + sizes)
    )
    graph = template(candidate.function, operands, (op,))
    if [value.dtype for value in graph.results] != node.dtypes:
        raise TypeError(f"{candidate.function.__name__} returns other types than {node.op}")
    return Match(candidate, graph, sizes, builder.nodes)


def _small_constant(value: Value) -> np.ndarray | None:
    count = value.shape.num_elements()
    if count is None or count > _LARGEST_CONSTANT or value.dtype in (tf.resource, tf.variant):
        return None
    return static_value(value)


@functools.cache
def _load_rules() -> None:
    package = importlib.import_module("keras_xla_guard._rewrite.rules")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
