"""Compiles a region for one set of inputs, and compares it with its plain form."""

from __future__ import annotations

import dataclasses
import time

import tensorflow as tf

from keras_xla_guard._build.executable import Executable
from keras_xla_guard._build.region import Region
from keras_xla_guard._graph.ir import LOOPS, within
from keras_xla_guard._rewrite.checks import NOT_FINITE
from keras_xla_guard._trial import compile_errors, narrowing, not_finite
from keras_xla_guard._trial.agreement import Expected, Symptom, find_difference
from keras_xla_guard._trial.comparison import Digest, disagreements
from keras_xla_guard._trial.copies import try_out
from keras_xla_guard._trial.mappings import has_room_for_code
from keras_xla_guard._trial.memory_bounds import oversized_buffer
from keras_xla_guard._trial.outcomes import (
    OUT_OF_MEMORY_ERRORS,
    Failed,
    Fault,
    Outcome,
    Passed,
    PlainFails,
    PlainNotFinite,
)
from keras_xla_guard._trial.reference import Reference, why_only_xla_may_run

NO_MEMORY = Failed(Fault.OUT_OF_MEMORY, "XLA ran out of memory.")
NO_MEMORY_TO_COMPARE = Failed(
    Fault.OUT_OF_MEMORY, "There was too little memory to finish comparing XLA's results."
)


# Enough to meet every op of a loop's body with a state that the loop has made.
_ITERATIONS_OF_A_BODY_TEST = 3


def run_trial(
    executable: Executable, region: Region, inputs: list[tf.Tensor], compares: bool, needs_xla: bool
) -> Outcome:
    """With `needs_xla`, the script runs under XLA unguarded, so it may use ops that plain lacks."""
    reference, expected, unverified_because = Reference.of(region), None, ""
    start = time.perf_counter()
    try:
        # Plain goes first: its errors are the user's, and on some of them XLA would abort.
        expected = Expected.of(reference, inputs) if compares else None
    except (tf.errors.OpError, MemoryError) as error:
        unverified_because = why_only_xla_may_run(error)
        if not isinstance(error, OUT_OF_MEMORY_ERRORS) and not (unverified_because and needs_xla):
            return PlainFails(error.message)
    plain_seconds = time.perf_counter() - start
    outcome, actual = _run_in_xla(executable, region, inputs, reference, expected is not None)
    if expected is None:
        if isinstance(outcome, Passed):
            return Passed(outcome.outputs, unverified_because)
        if not compares and outcome.fault in (Fault.COMPILE_ERROR, Fault.UNMET_CONDITION):
            # Plain has not run yet, and may refuse these inputs too.
            return _plain_failure(reference, inputs) or outcome
        return outcome
    try:
        if isinstance(outcome, Passed):
            wrong = _mismatch(executable, region, expected, actual)
            return wrong or Passed(outcome.outputs, plain_seconds=plain_seconds)
        if outcome.fault is Fault.NOT_FINITE:
            return _held_back(executable, region, expected)
    except OUT_OF_MEMORY_ERRORS:
        return NO_MEMORY_TO_COMPARE
    return outcome


def _held_back(
    executable: Executable, region: Region, expected: Expected
) -> Failed | PlainNotFinite:
    """For a region whose finite check has failed."""
    found = not_finite.explain(region, executable.plan, expected)
    if isinstance(found, Failed):
        return found
    reference, inputs = expected.reference, expected.inputs
    if region.written:
        if not found.is_handled:
            return found
        # Loss scaling often skips its first steps, which must not keep them from XLA for long.
        outputs = region.run_compiled(reference.copies(inputs).inputs)[0]
        actual = [Digest.of(each) for each in outputs]
        is_same = not disagreements(expected.digests[: len(outputs)], actual, reference.precision)
        return dataclasses.replace(found, outputs=outputs if is_same else None)
    outputs = region.run_compiled(inputs)[0]
    wrong = _mismatch(executable, region, expected, [Digest.of(each) for each in outputs])
    return wrong or dataclasses.replace(found, outputs=outputs)


def _mismatch(
    executable: Executable, region: Region, expected: Expected, actual: list[Digest]
) -> Failed | None:
    """If XLA's results are wrong, the failure, with the op at fault where one can be found."""
    is_shortened = region.requirements.most_iterations is not None
    difference = find_difference(expected, actual, distrusts_chaos=not is_shortened)
    if difference is None:
        return None
    if is_shortened:
        loops = [node for node in region.plan.nodes if any(n.op in LOOPS for n in within([node]))]
        return Failed(Fault.WRONG_RESULT, "Its first iterations differed from plain's.", loops[0])
    if difference.symptom is Symptom.NOT_FINITE:
        return not_finite.blame(region, executable.plan, expected)
    if difference.symptom is Symptom.CHAOTIC:
        return _wrong_body(executable, region, expected.inputs)
    return narrowing.find_wrong_op(region, executable.plan, expected, difference.places)


def _wrong_body(executable: Executable, region: Region, inputs: list[tf.Tensor]) -> Failed | None:
    """A chaotic loop ends anywhere, right or wrong. Its first iterations still have to agree."""
    # XLA has the final size of a growing array from the start, so a shorter loop cannot agree.
    if any(node.op == "TensorListReserve" and node.rewrite for node in region.plan.walk()):
        return None
    if not has_room_for_code(region.plan.colour.device):
        return None
    shortened = region.shortened(_ITERATIONS_OF_A_BODY_TEST)
    outcome = run_trial(executable, shortened, inputs, compares=True, needs_xla=False)
    if isinstance(outcome, Failed) and outcome.fault is Fault.WRONG_RESULT:
        return outcome
    return None


def _run_in_xla(
    executable: Executable,
    region: Region,
    inputs: list[tf.Tensor],
    reference: Reference,
    has_run_plain: bool,
) -> tuple[Passed | Failed, list[Digest]]:
    try:
        too_large = oversized_buffer(executable, region, inputs)
        if too_large is not None:
            return too_large, []
        flags: list[int] = []

        def run(given: list[tf.Tensor]) -> list[tf.Tensor]:
            outputs, flag = region.with_cached_code(lambda: region.run_compiled(given))
            flags.append(flag)
            return outputs

        outputs, digests = try_out(run, inputs, reference.written_dtypes)
        (flag,) = flags
        if flag == NOT_FINITE:
            return Failed(Fault.NOT_FINITE, "", was_compared=has_run_plain), []
        if flag:
            detail = "Its form for XLA does not cover these inputs."
            owner = region.lowered.owner_of(flag)
            return Failed(Fault.UNMET_CONDITION, detail, owner, may_be_chance=True), []
        return Passed(outputs), digests
    except OUT_OF_MEMORY_ERRORS:
        return NO_MEMORY, []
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
