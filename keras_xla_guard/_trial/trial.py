"""Compiles a region for one set of inputs, and compares it with its plain form."""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._build.executable import Executable
from keras_xla_guard._build.region import Region
from keras_xla_guard._trial import compile_errors, narrowing
from keras_xla_guard._trial.comparison import Digest
from keras_xla_guard._trial.memory_bounds import oversized_buffer
from keras_xla_guard._trial.outcomes import (
    OUT_OF_MEMORY_ERRORS,
    Failed,
    Fault,
    Outcome,
    Passed,
    PlainFails,
)
from keras_xla_guard._trial.reference import Reference, why_only_xla_may_run

_NO_MEMORY = Failed(Fault.OUT_OF_MEMORY, "XLA ran out of memory.")
NO_MEMORY_TO_COMPARE = Failed(
    Fault.OUT_OF_MEMORY, "There was too little memory to finish comparing XLA's results."
)


def run_trial(
    executable: Executable, region: Region, inputs: list[tf.Tensor], compares: bool, needs_xla: bool
) -> Outcome:
    """With `needs_xla`, the script runs under XLA unguarded, so it may use ops that plain lacks."""
    reference, expected, unverified_because = Reference.of(region), None, ""
    try:
        # Plain goes first: its errors are the user's, and on some of them XLA would abort.
        expected = reference.digests(inputs) if compares else None
    except (tf.errors.OpError, MemoryError) as error:
        unverified_because = why_only_xla_may_run(error)
        if not isinstance(error, OUT_OF_MEMORY_ERRORS) and not (unverified_because and needs_xla):
            return PlainFails(error.message)
    outcome, actual = _run_in_xla(executable, region, inputs, reference, expected is not None)
    if isinstance(outcome, Failed):
        is_users = not compares and outcome.fault is not Fault.OUT_OF_MEMORY
        return (_plain_failure(reference, inputs) if is_users else None) or outcome
    if expected is None:
        return Passed(outcome.outputs, unverified_because)
    try:
        suspects = reference.suspects(inputs, expected, actual)
        if not suspects:
            return outcome
        wrong = narrowing.find_wrong_op(region, inputs, executable.plan, expected, suspects)
    except OUT_OF_MEMORY_ERRORS:
        return NO_MEMORY_TO_COMPARE
    return wrong or outcome


def _run_in_xla(
    executable: Executable,
    region: Region,
    inputs: list[tf.Tensor],
    reference: Reference,
    wants_digests: bool,
) -> tuple[Passed | Failed, list[Digest]]:
    try:
        too_large = oversized_buffer(executable, region, inputs)
        if too_large is not None:
            return too_large, []
        copies = reference.copies(inputs)
        outputs, flag = region.run_compiled(copies.inputs)
        if flag:
            detail, owner = (
                "Its form for XLA does not cover these inputs.",
                region.lowered.owner_of(flag),
            )
            return Failed(Fault.UNMET_CONDITION, detail, owner, may_be_chance=True), []
        return Passed(outputs), copies.digests(outputs) if wants_digests else []
    except OUT_OF_MEMORY_ERRORS:
        return _NO_MEMORY, []
    except tf.errors.OpError as error:
        return compile_errors.explain(region, inputs, error.message), []


def _plain_failure(reference: Reference, inputs: list[tf.Tensor]) -> PlainFails | None:
    try:
        reference.digests(inputs)
    except OUT_OF_MEMORY_ERRORS:
        return None
    except tf.errors.OpError as error:
        return PlainFails(error.message)
    return None
