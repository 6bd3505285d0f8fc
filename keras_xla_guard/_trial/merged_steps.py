"""Holds a function that runs several steps to the same steps run one by one."""

from __future__ import annotations

from collections.abc import Sequence

from keras_xla_guard._build.merged import MergedSteps, Tensors
from keras_xla_guard._rewrite.prepare import Prepared
from keras_xla_guard._trial.comparison import Digest, disagreements
from keras_xla_guard._trial.snapshot import Snapshot
from keras_xla_guard._trial.whole_step import PlainStep, WholeStep


class _Stopped(Exception):
    """A step has raised, or its flag was down."""


def loop_agrees(
    merged: MergedSteps,
    prepared: Prepared,
    plain: PlainStep,
    batches: Sequence[Tensors],
    captures: Tensors,
) -> bool:
    """Over several steps rounding grows until it could hide a fault. So one turn of the loop is
    compared with plain, and several turns with as many calls of the same machine code.
    """
    whole, count = WholeStep(prepared, plain, Snapshot((), batches[0] + captures)), len(batches[0])

    def digests(*groups: Sequence[Tensors]) -> list[Digest]:
        def run(inputs: Tensors) -> Tensors:
            for group in groups:
                results = merged.run(group, inputs[count:])
                if len(results) < len(group):
                    raise _Stopped
            return results[-1]

        return whole.digests(run)

    try:
        first, together = digests(batches[:1]), digests(batches)
        one_by_one = digests(*([batch] for batch in batches))
    except _Stopped:
        return False
    return whole.matches(first) and not disagreements(one_by_one, together, whole.precision)
