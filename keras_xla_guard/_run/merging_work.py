"""Builds and verifies merged steps, on any thread. None means that steps stay single."""

from __future__ import annotations

import functools

import tensorflow as tf

from keras_xla_guard import _host as host
from keras_xla_guard._build import merged
from keras_xla_guard._build.executable import Executable
from keras_xla_guard._build.merged import Block, MergedSteps, Tensors
from keras_xla_guard._build.region import with_cached_code
from keras_xla_guard._choose.merging import Proposal
from keras_xla_guard._graph import effects, op_types
from keras_xla_guard._graph.ir import Graph
from keras_xla_guard._partition.layout import Layout
from keras_xla_guard._run.trace import Trace
from keras_xla_guard._trial.merged_steps import loop_agrees
from keras_xla_guard._trial.whole_step import can_be_replayed


def why_single(graph: Graph, writes: bool) -> str:
    """What it is about a step that rules merging out, as a sentence, or else ""."""
    for node in graph.walk():
        is_quiet = effects.is_harmless(node) or op_types.writes_a_variable(node.op)
        if not (node.bodies or is_quiet) or "seed2" in node.attrs:
            return f"The step has the op {node.op}, which has to run in its turn."
    if writes and not merged.has_fixed_results(graph):
        return "The step returns something other than numbers of a fixed shape."
    return ""


def side_by_side(
    trace: Trace,
    executable: Executable | None,
    proposal: Proposal,
    block: Block,
    captures: Tensors,
) -> MergedSteps | None:
    """It calls what single steps call, so there is no new code to verify."""
    graph = trace.graph
    if not can_be_replayed(graph):
        return None
    if executable is None:
        step = merged.called_plain_step(trace.plain_step(has_run=True).name, graph)
    elif executable.layout is Layout.ATOMIC:
        step = merged.called_step(executable)
    else:
        return None
    steps = merged.side_by_side(step, graph, len(block.batches), proposal.size, proposal.lanes)
    results: list[Tensors] = []
    steps.run(block, captures, results)
    return steps if len(results) == block.steps else None


def in_a_plain_loop(
    trace: Trace, executable: None, proposal: Proposal, block: Block, captures: Tensors
) -> MergedSteps | None:
    """Each turn calls what a single step calls, so there is no new code to verify."""
    name = trace.plain_step(has_run=True).name
    return merged.in_a_plain_loop(name, trace.graph, len(block.batches), proposal.size)


def can_run_in_a_loop(executable: Executable) -> bool:
    return can_be_replayed(executable.prepared.graph) and merged.can_loop(executable)


def in_a_loop(
    trace: Trace,
    executable: Executable,
    proposal: Proposal,
    block: Block,
    captures: Tensors,
) -> MergedSteps | None:
    """The variables among `captures` are a snapshot's."""
    prepared = executable.prepared
    if not can_run_in_a_loop(executable):
        return None
    steps = merged.in_a_loop(executable, len(block.batches), proposal.size)
    plain = trace.plain_step(has_run=False)
    try:
        is_ready = with_cached_code(
            steps.new_code,
            functools.partial(loop_agrees, steps, prepared, plain, block, captures),
        )
    except tf.errors.OpError:
        is_ready = False  # Plain has refused this batch, or memory is short.
    host.release_freed_memory()
    return steps if is_ready else None
