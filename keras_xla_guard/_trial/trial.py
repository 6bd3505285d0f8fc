"""Compiles a region for one set of inputs, and compares it with its plain form."""

from __future__ import annotations

import contextlib

import tensorflow as tf

from keras_xla_guard._build.region import Region
from keras_xla_guard._diagnose.target import device_type
from keras_xla_guard._partition.plan import Plan
from keras_xla_guard._trial import compile_errors, narrowing
from keras_xla_guard._trial.comparison import Digest, Jitter, Precision, disagreements
from keras_xla_guard._trial.copies import Copies, new_variable, read
from keras_xla_guard._trial.verdicts import Failed, Passed, PlainFails, Verdict


def run_trial(region: Region, inputs: list[tf.Tensor], plan: Plan, verify: bool) -> Verdict:
    expected = None
    try:
        # Plain goes first: its errors are the user's, and on some of them XLA would abort.
        expected = _plain_digests(region, inputs) if verify else None
    except (tf.errors.ResourceExhaustedError, MemoryError):
        pass
    except tf.errors.OpError as error:
        return PlainFails(error.message)
    try:
        copies = Copies(region, inputs)
        outputs, failed_check = region.run_compiled(copies.inputs)
        if failed_check is None and expected is None:
            return Passed(outputs, is_verified=False)
        if failed_check is None and expected is not None:
            actual = _digests(outputs, copies)
            del copies
            return _compare(region, inputs, plan, expected, actual) or Passed(outputs, True)
    except (tf.errors.ResourceExhaustedError, MemoryError):
        return Passed(None, is_verified=False)
    except tf.errors.OpError as error:
        in_plain = _plain_failure(region, inputs) if expected is None else None
        return in_plain or compile_errors.explain(region, inputs, error.message)
    in_plain = _plain_failure(region, inputs) if expected is None else None
    detail = "Its form for XLA does not cover these inputs."
    return in_plain or Failed("unsafe-op", detail, failed_check, may_be_chance=True)


def compiled_outputs(region: Region, inputs: list[tf.Tensor]) -> list[tf.Tensor] | None:
    try:
        outputs, failed_check = region.run_compiled(Copies(region, inputs).inputs)
    except tf.errors.OpError:
        return None
    return None if failed_check else outputs


def _digests(outputs: list[tf.Tensor], copies: Copies) -> list[Digest]:
    changes = [Digest.of(copies.after(index), old) for index, old in copies.before.items()]
    return [Digest.of(output) for output in outputs] + changes


def _plain_digests(region: Region, inputs: list[tf.Tensor]) -> list[Digest]:
    return _digests(*_run_plain(region, inputs))


def _run_plain(region: Region, inputs: list[tf.Tensor]) -> tuple[list[tf.Tensor], Copies]:
    """Grappler is not worth its time for one run, unless an op has no kernel as it stands."""
    with contextlib.suppress(tf.errors.OpError):
        copies = Copies(region, inputs)
        return region.run_plain(copies.inputs, optimized=False), copies
    copies = Copies(region, inputs)
    return region.run_plain(copies.inputs, optimized=True), copies


def _plain_failure(region: Region, inputs: list[tf.Tensor]) -> PlainFails | None:
    try:
        _run_plain(region, inputs)
    except tf.errors.OpError as error:
        return PlainFails(error.message)
    return None


def _compare(
    region: Region,
    inputs: list[tf.Tensor],
    plan: Plan,
    expected: list[Digest],
    actual: list[Digest],
) -> Failed | None:
    precision = Precision.lowest_in(region.graph.walk(), device_type(region.plan.colour.device))

    def run_jittered(run: int) -> list[Digest]:
        jitter, moved = Jitter(precision, run), []
        for index, tensor in enumerate(inputs):
            dtype = region.variable_dtypes.get(index)
            if dtype is not None:
                tensor = new_variable(jitter(read(tensor, dtype)), tensor.device)
            elif index not in region.lowered.constants:
                tensor = jitter(tensor)
            moved.append(tensor)
        return _plain_digests(region, moved)

    if not disagreements(expected, actual, precision, run_jittered):
        return None
    return narrowing.find_wrong_op(region, inputs, plan, precision, actual)
