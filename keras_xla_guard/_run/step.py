"""What an entry point tells the core about the function that it guards."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection

from keras_xla_guard._compat.function_hooks import Role
from keras_xla_guard._report.functions import FunctionReport, StepKind


def _unknown() -> None:
    return None


@dataclasses.dataclass(frozen=True)
class Step:
    kind: StepKind
    name: str
    # Whether the script runs it under XLA when it is not guarded, or has asked for that.
    wants_xla: bool = False
    # Those of the model, whether or not this step has ops of them.
    layer_names: Collection[str] = ()
    # How often the running job will still call it, if that is known.
    calls_left: Callable[[], int | None] = _unknown

    @property
    def has_gradients(self) -> bool:
        """False where gradients, losses and dropout are rightly missing."""
        return self.kind not in (StepKind.TEST, StepKind.PREDICT)

    def blank_report(self, role: Role = Role.WHOLE) -> FunctionReport:
        name = self.name if role is Role.WHOLE else f"{self.name} ({role.value})"
        return FunctionReport(name, is_users_function=self.kind is StepKind.FUNCTION)
