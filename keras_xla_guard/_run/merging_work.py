"""Builds and verifies merged steps, on any thread. None means that steps stay single."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import tensorflow as tf

from keras_xla_guard import _host as host
from keras_xla_guard._build import merged
from keras_xla_guard._build.executable import Executable
from keras_xla_guard._build.merged import MergedSteps, Tensors
from keras_xla_guard._build.region import with_cached_code
from keras_xla_guard._choose.merging import Proposal
from keras_xla_guard._graph import effects
from keras_xla_guard._partition.layout import Layout
from keras_xla_guard._run.trace import Trace
from keras_xla_guard._trial.merged_steps import loop_agrees
from keras_xla_guard._trial.whole_step import can_be_replayed


def side_by_side(
    trace: Trace,
    executable: Executable | None,
    proposal: Proposal,
    batches: Sequence[Tensors],
    captures: Tensors,
) -> MergedSteps | None:
    """It calls what single steps call, so there is no new code to verify."""
    graph = trace.graph
    if not (can_be_replayed(graph) and all(map(effects.is_harmless, graph.nodes))):
        return None
    if executable is None:
        step = merged.called_plain_step(trace.plain_step(has_run=True).name, graph)
    elif executable.layout is Layout.ATOMIC:
        step = merged.called_step(executable)
    else:
        return None
    steps = merged.side_by_side(step, graph, len(batches[0]), proposal.size, proposal.lanes)
    return steps if len(steps.run(batches, captures)) == len(batches) else None


def can_run_in_a_loop(executable: Executable) -> bool:
    return can_be_replayed(executable.prepared.graph) and merged.can_loop(executable)


def in_a_loop(
    trace: Trace,
    executable: Executable,
    proposal: Proposal,
    batches: Sequence[Tensors],
    captures: Tensors,
) -> MergedSteps | None:
    """The variables among `captures` are a snapshot's."""
    prepared = executable.prepared
    if not can_run_in_a_loop(executable):
        return None
    steps = merged.in_a_loop(executable, len(batches[0]), proposal.size)
    plain = trace.plain_step(has_run=False)
    try:
        is_ready = with_cached_code(
            steps.new_code,
            functools.partial(loop_agrees, steps, prepared, plain, batches, captures),
        )
    except tf.errors.OpError:
        is_ready = False  # Plain has refused this batch, or memory is short.
    host.release_freed_memory()
    return steps if is_ready else None
