"""The callables that run a step, and what they hand back when a step needs attention."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator

import tensorflow as tf

from keras_xla_guard._build.executable import Executable
from keras_xla_guard._build.gates import Gates
from keras_xla_guard._build.merged import MergedSteps
from keras_xla_guard._compat.tf_internals import FlatCall
from keras_xla_guard._partition.layout import Layout
from keras_xla_guard._schedule import events
from keras_xla_guard._schedule.variants import Variant
from keras_xla_guard._trial.history import Signature


@dataclasses.dataclass(frozen=True)
class HeldBack:
    """The step has changed nothing, and must run again plain."""

    # The number of the check that failed, or the error that the program raised.
    cause: int | tf.errors.OpError


class HeldBackCall(Exception):
    """Hands a direct call that XLA has held back to its caller, which makes it eagerly."""


@dataclasses.dataclass(frozen=True)
class LeftInputs:
    """The step is done. Some regions ran plain, and have left their inputs for a trial."""

    outputs: list[tf.Tensor]


StepCall = Callable[[list[tf.Tensor]], list[tf.Tensor] | HeldBack | LeftInputs]


@dataclasses.dataclass(slots=True, eq=False)
class Route:
    """The scheduler's `order` for one signature, as functions."""

    call: StepCall
    signature: Signature
    order: events.Route
    # How many more steps may take it before the session wants to see one.
    steps_left: int
    blocks: MergedSteps | None = None
    # Whether the session wants to hear when a call has ended.
    is_watched: bool = False
    # The plan behind `call`, if its steps can be pipelined.
    pipelined: Executable | None = None
    # The steps that the session has not counted yet.
    single_steps: int = 0
    merged_steps: int = 0

    def take_counts(self) -> Iterator[tuple[Variant, int]]:
        single, merged = self.single_steps, self.merged_steps
        self.single_steps = self.merged_steps = 0
        if single:
            yield self.order.single, single
        if merged and self.order.merged:
            yield self.order.merged, merged


def step_call(executable: Executable, gates: Gates) -> StepCall:
    program = executable.program
    call, status_matters = program.call, program.status_matters
    tables = gates.handles if program.takes_tables else []
    writes = any(region.written for region in executable.regions.values())

    def run_atomic(inputs: list[tf.Tensor]) -> list[tf.Tensor] | HeldBack:
        try:
            outputs = call(inputs)
        except tf.errors.OpError as error:
            # XLA may have begun to reuse the variables' memory. Any other error comes before that.
            if writes and isinstance(error, tf.errors.ResourceExhaustedError):
                raise
            return HeldBack(error)
        flag = outputs.pop()
        return HeldBack(int(flag)) if status_matters and flag else outputs

    def run(inputs: list[tf.Tensor]) -> list[tf.Tensor] | LeftInputs:
        outputs = call(inputs + tables)
        left = outputs.pop()
        return LeftInputs(outputs) if status_matters and left else outputs

    return run_atomic if executable.layout is Layout.ATOMIC else run


def unsupervised(call: StepCall, plain: FlatCall) -> FlatCall:
    """`call` with nobody to look into its signals. Only a rewrite's condition can hold it back."""

    def run(inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        result = call(inputs)
        if isinstance(result, HeldBack):
            if isinstance(result.cause, Exception):
                raise result.cause
            return plain(inputs)
        return result.outputs if isinstance(result, LeftInputs) else result

    return run
