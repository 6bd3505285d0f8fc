"""Makes the form of a region that XLA compiles, from its plain form."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from keras_xla_guard._diagnose.constants import Demands, constant_inputs, trace_demands
from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.ir import Graph, Node, Value
from keras_xla_guard._graph.knowledge import Knowledge
from keras_xla_guard._rewrite import saved_state
from keras_xla_guard._rewrite.checks import Checks
from keras_xla_guard._rewrite.dynamic_sizes import refuse_dynamic_sizes
from keras_xla_guard._rewrite.invariants import pass_invariants_to_gradients
from keras_xla_guard._rewrite.padding import pad
from keras_xla_guard._rewrite.writes import settle_variables


@dataclasses.dataclass(frozen=True)
class Lowered:
    # Its results are the plain form's, then the two that `Checks` adds.
    graph: Graph
    checks: Checks
    # Positions among the plain form's arguments: those it takes, and those compiled in.
    used: list[int]
    constants: list[int]


def lower(
    plain: Graph, device_type: str, padded: Collection[Node], unrewritten: Collection[Node]
) -> Lowered:
    graph = plain.copy()
    for inner in list(graph.graphs()):
        if any(node.source in padded for node in inner.nodes):
            pad(inner, padded)
    for node in graph.walk():
        if node.has_bucket and node.source not in padded:
            del node.inputs[-1]
        node.has_bucket = False
    saved_state.apply_bounds(graph)
    for inner in list(graph.graphs()):
        _apply_rewrites(inner, unrewritten)
        refuse_dynamic_sizes(inner)
    for inner in graph.graphs():
        inner.tidy()
    pass_invariants_to_gradients(graph)
    demands = _demands(graph)
    saved_state.save_sizes_as_shapes(graph, demands.containers)
    saved_state.unwrap_optionals(graph)
    checks = Checks(graph, Knowledge(graph, demands.args))
    settle_variables(graph, checks.passed, device_type)
    graph.tidy()
    taken = {*graph.users(), *graph.results}
    used = [index for index, arg in enumerate(graph.args) if Value(arg) in taken]
    constants = [index for index in used if graph.args[index] in demands.args]
    graph.args = [graph.args[index] for index in used]
    return Lowered(graph, checks, used, constants)


def _demands(graph: Graph) -> Demands:
    knowledge = Knowledge(graph)
    needs = [(node, value) for node in graph.walk() for value in constant_inputs(node, knowledge)]
    return trace_demands(needs, knowledge)


def _apply_rewrites(graph: Graph, unrewritten: Collection[Node]) -> None:
    replacements: dict[Value, Value] = {}
    substitutes: dict[Node, Node] = {}
    for node in graph.nodes[:]:
        if node.rewrite is not None and node.source not in unrewritten:
            builder = Builder([], node)
            results = builder.inline(node.rewrite, node.inputs, after=node.controls)
            replacements.update(zip(node.outputs, results, strict=True))
            stateful = [added for added in builder.nodes if added.is_stateful]
            substitutes[node] = builder.node("NoOp", after=stateful + node.controls)
            graph.nodes += builder.nodes
    if substitutes:
        graph.nodes = [node for node in graph.nodes if node not in substitutes]
        graph.redirect(replacements)
        graph.substitute(substitutes)
        graph.tidy()
