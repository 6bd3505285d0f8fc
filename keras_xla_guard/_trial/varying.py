"""Finds the part of a region whose sizes change, by running it on inputs that differ."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

import tensorflow as tf

from keras_xla_guard._build.region import Region
from keras_xla_guard._compat import tf_internals
from keras_xla_guard._diagnose.constants import named_constant_inputs
from keras_xla_guard._graph.builder import own_inputs
from keras_xla_guard._graph.evaluate import interpret, run_node
from keras_xla_guard._graph.ir import Graph, Node, Value
from keras_xla_guard._partition.work import is_heavy
from keras_xla_guard._rewrite.prepare import Prepared
from keras_xla_guard._trial.copies import Copies


def varying_ops(
    region: Region, samples: Sequence[list[tf.Tensor]], padded: Collection[Value]
) -> set[Node]:
    """Compares the two most alike samples, so that a short last batch does not count."""
    try:
        sizes = [_sizes(region, inputs, padded) for inputs in samples]
    except tf.errors.OpError:
        return set()
    differences = [
        {node for node in first if first[node] != second[node]}
        for first, second in itertools.combinations(sizes, 2)
    ]
    return min(filter(None, differences), key=len, default=set())


def foreseeably_varying(prepared: Prepared) -> frozenset[Node]:
    """The ops that meet a size which an op outside XLA takes from the data, found without a run."""
    unsized: set[Value] = set()
    varying = set()
    for node in prepared.graph.nodes:
        obstacle = prepared.obstacles.get(node)
        is_source = obstacle is not None and obstacle.id == "no-kernel"
        is_source = is_source and all(value.shape.is_fully_defined() for value in node.inputs)
        if is_source or not unsized.isdisjoint(node.inputs):
            varying.add(node)
            unsized.update(value for value in node.outputs if not value.shape.is_fully_defined())
    return frozenset(varying - prepared.obstacles.keys())


def is_worth_splitting(region: Region, varying: Collection[Node], is_direct: bool) -> bool:
    """A split saves compilations of the rest, but makes every step of a direct plan slower."""
    fixed = [node for node in region.plan.nodes if node not in varying]
    heavy, heavy_and_fixed = (
        sum(map(is_heavy, Graph([], nodes, []).walk())) for nodes in (region.plan.nodes, fixed)
    )
    if is_direct:
        return 2 * heavy_and_fixed >= max(heavy, 1)
    return bool(heavy_and_fixed) or 4 * len(fixed) >= len(region.plan.nodes)


def _sizes(
    region: Region, inputs: list[tf.Tensor], padded: Collection[Value]
) -> dict[Node, object]:
    """For each op, all that XLA would compile into it."""
    sizes: dict[Node, object] = {}

    def note(node: Node, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        outputs, source = run_node(node, tensors), node.source
        given = dict(zip(source.inputs + source.outputs, [*tensors, *outputs], strict=True))
        constants = source.inputs[len(own_inputs(source)) :]
        if source.has_bucket:
            constants = constants[-1:] if Value(source) in padded else constants
        elif not source.bodies and "Slice" not in source.op and "Stitch" not in source.op:
            constants += named_constant_inputs(source)
        sizes[source] = (
            [tf_internals.shape_tuple(t) for value, t in given.items() if value not in padded],
            [given[value].numpy().tobytes() for value in constants if value not in padded],
        )
        return outputs

    interpret(region.graph, Copies(region, inputs).inputs, note)
    return sizes
