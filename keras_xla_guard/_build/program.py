"""Assembles the regions and the ops between them into one function."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import tensorflow as tf

from keras_xla_guard._build.gates import add_gate, fork, join, runnable
from keras_xla_guard._build.region import Region
from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.emit import Function
from keras_xla_guard._graph.ir import LOOPS, Graph, Node, Value, argument
from keras_xla_guard._partition.plan import Plan, RegionPlan
from keras_xla_guard._partition.work import is_heavy


def build_program(
    graph: Graph, plan: Plan, regions: Mapping[RegionPlan, Region], host: str, is_gated: bool
) -> Function:
    """A gated program takes the gates' tables last, and returns last how many inputs they kept."""
    assembler = _Assembler(plan, regions, host, is_gated)
    program = assembler.assemble(graph)
    if is_gated:
        builder, misses = Builder(program.nodes, device=host), Value(program.args[-1])
        program.results.append(builder.value("LookupTableSizeV2", misses, after=assembler.ends))
    # Grappler would also optimise the plain form of every region, which may never run.
    optimized = any(is_heavy(node) for node in plan.outside)
    return Function(program, "step", optimized=optimized, calls=assembler.calls)


@dataclasses.dataclass
class _Assembler:
    plan: Plan
    regions: Mapping[RegionPlan, Region]
    host: str
    is_gated: bool
    calls: list[Function] = dataclasses.field(default_factory=list)
    # The nodes of the graph assembled last after which its gates are done.
    ends: list[Node] = dataclasses.field(default_factory=list)

    def assemble(self, graph: Graph) -> Graph:
        built = Graph([arg.copy([], []) for arg in graph.args], [], [])
        values = {Value(old): Value(new) for old, new in zip(graph.args, built.args, strict=True)}
        tables = [Value(argument(tf.resource)) for _ in range(2 * self.is_gated)]
        built.args += [table.node for table in tables]
        finished: dict[Node, Node] = {}
        ends: list[Node] = []

        def value_of(value: Value) -> Value:
            if value not in values:
                values[value] = Value(Builder(built.nodes).add(value.node.copy([], [])))
            return values[value]

        for unit in self.plan.schedules[graph]:
            nodes = unit.nodes if isinstance(unit, RegionPlan) else [unit]
            after = list(
                dict.fromkeys(finished[c] for n in nodes for c in n.controls if c in finished)
            )
            if isinstance(unit, RegionPlan):
                region = self.regions[unit]
                inputs = [value_of(value) for value in region.inputs]
                outputs, last = self._call(built, region, inputs, after, tables, ends)
            else:
                last = self._copy(unit, [value_of(value) for value in unit.inputs], after, tables)
                built.nodes.append(last)
                outputs = last.outputs
                ends += [last] * bool(unit.bodies)
            values.update(zip(unit.outputs, outputs, strict=False))
            finished.update(dict.fromkeys(nodes, last))
        built.results = [value_of(value) for value in graph.results]
        self.ends = ends
        return built

    def _copy(
        self, node: Node, inputs: list[Value], after: list[Node], tables: list[Value]
    ) -> Node:
        if not any(self._has_regions(body) for body in node.bodies):
            return node.copy(inputs, after)
        copy = dataclasses.replace(node, bodies=[]).copy(inputs + tables, after)
        copy.bodies = [self.assemble(body) for body in node.bodies]
        if node.op in LOOPS:
            body = copy.bodies[1]
            body.results += [Value(arg) for arg in body.args[len(node.inputs) :]]
            copy.dtypes += [table.dtype for table in tables]
            copy.shapes += [table.shape for table in tables]
        return copy

    def _has_regions(self, graph: Graph) -> bool:
        return any(
            isinstance(unit, RegionPlan) or any(self._has_regions(body) for body in unit.bodies)
            for unit in self.plan.schedules.get(graph, ())
        )

    def _call(
        self,
        graph: Graph,
        region: Region,
        inputs: list[Value],
        after: list[Node],
        tables: list[Value],
        ends: list[Node],
    ) -> tuple[list[Value], Node]:
        """Returns the region's outputs, and a node after which it has finished."""
        builder = Builder(graph.nodes, device=region.plan.colour.device)
        on_host = Builder(graph.nodes, device=self.host)
        # Nodes that are alive if XLA is to run, and if the plain form is.
        for_xla, for_plain = [], []
        if tables:
            approved, unknown, end = add_gate(builder, self.host, tables, region, inputs)
            for_xla, for_plain = [approved], [unknown]
            ends.append(end)
        self.calls.append(region.xla)
        used = [inputs[index] for index in region.lowered.used]
        done = call = region.xla.call_node(builder, used, after + for_xla)
        *outputs, passed, _ = call.outputs
        if region.lowered.checks.can_fail_in_a_step:
            done, failed = fork(on_host, passed)
            on_host.constant(True, after=[call])
            outputs = [builder.value("Identity", value, after=[done]) for value in outputs]
            outputs = [runnable(value, self.host) for value in outputs]
            for_plain.append(failed)
        if for_plain:
            self.calls.append(region.plain)
            start = on_host.node("Merge", [Value(node) for node in for_plain])
            on_host.constant(True, after=[start])
            plain = region.plain.call_node(builder, inputs, [*after, start])
            pairs = zip(outputs, plain.outputs, strict=True)
            outputs = [runnable(builder.value("Merge", list(pair)), self.host) for pair in pairs]
            done = join(on_host, [done, plain])
        for output, original in zip(outputs, region.plan.outputs, strict=True):
            output.node.shapes[output.port] = original.shape
        return outputs, done
