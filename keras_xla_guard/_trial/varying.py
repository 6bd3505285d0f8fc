"""Finds the part of a region whose sizes change, by running it on inputs of several sizes."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

import numpy as np
import tensorflow as tf

from keras_xla_guard._build.region import Region, ShapeKey
from keras_xla_guard._compat import tf_internals
from keras_xla_guard._diagnose import op_kinds
from keras_xla_guard._diagnose.constants import named_constant_inputs
from keras_xla_guard._diagnose.obstacles import finding_of
from keras_xla_guard._graph.evaluate import interpret, run_node
from keras_xla_guard._graph.ir import Node, Value, data_ancestors, within
from keras_xla_guard._graph.knowledge import MEASURES
from keras_xla_guard._partition.work import is_heavy
from keras_xla_guard._rewrite.prepare import Prepared
from keras_xla_guard._trial.copies import Copies


def varying_ops(
    region: Region, inputs: list[tf.Tensor], keys: Sequence[ShapeKey], padded: Collection[Value]
) -> set[Node]:
    """Compares the two most alike keys, so that a short last batch does not count."""
    try:
        sizes = [_sizes(region, _resized(region, inputs, key), padded) for key in keys]
    except (tf.errors.OpError, MemoryError):
        return set()
    differences = [
        {node for node in first if first[node] != second[node]}
        for first, second in itertools.combinations(sizes, 2)
    ]
    return min(filter(None, differences), key=len, default=set())


def _resized(region: Region, inputs: list[tf.Tensor], key: ShapeKey) -> list[tf.Tensor]:
    """Inputs that have `key`, so that no earlier batch has to be kept."""
    if region.key(inputs) == key:
        return inputs
    resized = list(inputs)
    for index, shape in zip(region.unsized, key.shapes, strict=True):
        if inputs[index].shape != shape:
            resized[index] = tf.zeros(shape, inputs[index].dtype)
    for index, content in zip(region.lowered.constants, key.constants, strict=True):
        numbers = np.frombuffer(content, inputs[index].dtype.as_numpy_dtype)
        resized[index] = tf.constant(numbers.reshape(resized[index].shape))
    return resized


def foreseen_keys(region: Region, inputs: list[tf.Tensor]) -> list[ShapeKey]:
    """A size that is drawn at random will vary, so there is no need to wait and see."""
    other = list(inputs)
    for index in region.lowered.constants:
        sources = data_ancestors(
            [region.inputs[index].node], through=lambda n: n.op not in MEASURES
        )
        is_drawn = any(op_kinds.finding_for(node.op) == "random-sampler" for node in sources)
        if is_drawn and inputs[index].dtype.is_integer:
            other[index] = tf.where(inputs[index] > 1, inputs[index] - 1, inputs[index])
    return [key for key in [region.key(other)] if key != region.key(inputs)]


def foreseeably_varying(prepared: Prepared) -> frozenset[Node]:
    """The ops that meet a size which an op outside XLA takes from the data, found without a run."""
    unsized: set[Value] = set()
    varying = set()
    for node in prepared.graph.nodes:
        is_source = finding_of(prepared.obstacles.get(node)) == "no-kernel"
        is_source = is_source and all(value.shape.is_fully_defined() for value in node.inputs)
        if is_source or not unsized.isdisjoint(node.dependencies):
            varying.add(node)
            unsized.update(value for value in node.outputs if not value.shape.is_fully_defined())
    return frozenset(varying - prepared.obstacles.keys())


def is_worth_splitting(region: Region, varying: Collection[Node], has_gates: bool) -> bool:
    """A split saves compilations of the rest, but brings gates, which make every step slower."""
    fixed = [node for node in region.plan.nodes if node not in varying]
    heavy, heavy_and_fixed = (
        sum(map(is_heavy, within(each))) for each in (region.plan.nodes, fixed)
    )
    if not has_gates:
        return 2 * heavy_and_fixed >= max(heavy, 1)
    return bool(heavy_and_fixed) or 4 * len(fixed) >= len(region.plan.nodes)


def _sizes(
    region: Region, inputs: list[tf.Tensor], padded: Collection[Value]
) -> dict[Node, object]:
    """For each op, all that XLA would compile into it."""
    sizes: dict[Node, object] = {}
    compiled_in = {node: _compiled_in(node, padded) for node in region.plan.nodes}
    wanted = {value for values in compiled_in.values() for value in values}
    pairs = zip(region.inputs, inputs, strict=True)
    contents = {value: tensor.numpy().tobytes() for value, tensor in pairs if value in wanted}

    def note(node: Node, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        # Made-up inputs may fail a check that real ones pass.
        outputs, source = [] if node.op == "Assert" else run_node(node, tensors), node.source
        given = dict(zip(source.inputs + source.outputs, [*tensors, *outputs], strict=True))
        contents.update({v: given[v].numpy().tobytes() for v in source.outputs if v in wanted})
        sizes[source] = (
            [tf_internals.shape_tuple(t) for value, t in given.items() if value not in padded],
            [contents[value] for value in compiled_in.get(source, ())],
        )
        return outputs

    interpret(region.graph, Copies.for_region(region, inputs).inputs, note)
    return sizes


def _compiled_in(node: Node, padded: Collection[Value]) -> list[Value]:
    if node.bucket is not None and Value(node) in padded:
        return [node.bucket]
    takes_positions = "Slice" in node.op or "Stitch" in node.op
    values = node.sizes + ([] if takes_positions else named_constant_inputs(node))
    return [value for value in values if value not in padded]
