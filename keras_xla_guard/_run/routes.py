"""The callables that run a step, and what they hand back when a step needs attention."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

import tensorflow as tf

from keras_xla_guard._build.executable import Executable
from keras_xla_guard._build.gates import Gates
from keras_xla_guard._choose.choice import Choice
from keras_xla_guard._choose.usage import Usage
from keras_xla_guard._compat.tf_internals import FlatCall
from keras_xla_guard._partition.layout import Layout
from keras_xla_guard._trial.history import Signature

FOR_GOOD = 1 << 62
_MOST_ROUTES = 256


@dataclasses.dataclass(frozen=True)
class HeldBack:
    """The step has changed nothing, and must run again plain."""

    # The number of the check that failed, or the error that the program raised.
    cause: int | tf.errors.OpError


@dataclasses.dataclass(frozen=True)
class LeftInputs:
    """The step is done. Some regions ran plain, and have left their inputs for a trial."""

    outputs: list[tf.Tensor]


StepCall = Callable[[list[tf.Tensor]], list[tf.Tensor] | HeldBack | LeftInputs]


@dataclasses.dataclass(slots=True, eq=False)
class Route:
    call: StepCall
    choice: Choice
    # How many more steps may take it before the session wants to see one.
    steps_left: int = 0
    is_timed: bool = False


class RouteBook:
    """The routes that a session has handed out. They count the steps that it does not see."""

    def __init__(self) -> None:
        self.by_signature: Mapping[Signature, Route] = {}
        self._granted: dict[Signature, int] = {}

    def issue(self, signature: Signature, route: Route) -> Route:
        kept = self.by_signature if len(self.by_signature) < _MOST_ROUTES else {}
        self.by_signature = {**kept, signature: route}
        self._granted = {each: route.steps_left for each, route in self.by_signature.items()}
        return route

    def tally(self, usage: Usage) -> None:
        for signature, route in self.by_signature.items():
            usage.count(
                signature, route.choice.uses_xla, self._granted[signature] - route.steps_left
            )
            self._granted[signature] = route.steps_left

    def clear(self, usage: Usage) -> None:
        """The routes also run out, in case a dispatcher still has one."""
        self.tally(usage)
        for route in self.by_signature.values():
            route.steps_left = 0
        self.by_signature = {}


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
