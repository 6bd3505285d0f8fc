"""Whether a `tf.data` pipeline can see anything that a step changes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from keras_xla_guard._compat import iterators, tf_internals
from keras_xla_guard._graph import op_types
from keras_xla_guard._graph.ir import BRANCHES, LOOPS

# The stages that give only what their inputs, their functions and their files hold. A stage's
# class and its op have the same name, but for an underscore and a version.
_STAGE_NAME = re.compile(r"_?(\w+)Dataset(?:V\d)?")
_KNOWN_STAGES = frozenset(
    """AssertCardinality Batch Cache Concatenate Csv DenseToRagged DenseToSparseBatch
    DirectedInterleave Filter FixedLengthRecord FlatMap GroupByWindow IgnoreErrors Interleave List
    Map Options PaddedBatch ParallelBatch ParallelInterleave ParallelMap ParseExample Prefetch
    Random Range Rebatch Repeat Restructured Rewrite Scan Shard Shuffle Skip Take TakeWhile Tensor
    TensorSlice TextLine TFRecord Unbatch Zip""".split()
)
# Ops that count as stateful, though they see nothing that a step changes.
_KNOWN_STATEFUL_OPS = frozenset(
    """Assert CheckNumerics DummyMemoryCache DummySeedGenerator LookupTableFindV2 LookupTableSizeV2
    ReadFile StatefulPartitionedCall""".split()
).union(BRANCHES, LOOPS)


def can_be_read_ahead(dataset: Any) -> bool:
    """True only if all its stages and ops are known not to tell how far training has got."""
    for stage in _stages_of(dataset):
        kind = type(stage)
        is_tensorflows = kind.__module__.startswith("tensorflow.python.data.")
        if not (is_tensorflows and _is_a_known_stage(kind.__name__)):
            return False
        for graph in iterators.graphs_of(stage):
            # A variant may be another dataset, whose stages cannot be seen from here.
            if any(each.dtype == tf.variant for each in graph.inputs):
                return False
            if not all(map(_is_a_known_op, iterators.op_types_in(graph))):
                return False
    return True


def locks_a_file(dataset: Any) -> bool:
    """For one that `can_be_read_ahead`. Its next pass could not start until this one has ended."""
    stages = list(_stages_of(dataset))
    graphs = (graph for stage in stages for graph in iterators.graphs_of(stage))
    has_an_inner_cache = any(
        op.startswith("CacheDataset") for graph in graphs for op in iterators.op_types_in(graph)
    )
    return has_an_inner_cache or any(map(iterators.caches_in_a_file, stages))


def _stages_of(dataset: Any) -> Iterator[Any]:
    stages, seen = [dataset], {id(dataset)}
    for stage in stages:
        yield stage
        stages += [each for each in iterators.inputs_of(stage) if id(each) not in seen]
        seen.update(map(id, iterators.inputs_of(stage)))


def _is_a_known_stage(name: str) -> bool:
    match = _STAGE_NAME.fullmatch(name)
    return match is not None and match[1] in _KNOWN_STAGES


def _is_a_known_op(op: str) -> bool:
    definition = tf_internals.op_def(op)
    if definition is None or op in op_types.PYTHON_CALLS:
        return False
    if op_types.is_pipeline(op):
        return _is_a_known_stage(op)
    draws_numbers = any(attr.name == "seed2" for attr in definition.attr)
    return not definition.is_stateful or draws_numbers or op in _KNOWN_STATEFUL_OPS
