"""Whether a job is long enough, in seconds, to pay for one more compilation.

It needs no TensorFlow. The estimates are from the benchmark's models on two CPU cores.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from keras_xla_guard import _host as host
from keras_xla_guard._choose.usage import Usage

# Planning, compiling and verifying, until that has been timed once.
_SECONDS_PER_PLAN, _SECONDS_PER_OP = 1.5, 0.0032
# What a plain function's first call takes beyond a step.
_SET_UP_SECONDS, _SET_UP_SECONDS_PER_OP = 0.01, 0.0005
# What tracing takes, which is part of a job too.
_TRACING_SECONDS_PER_OP = 0.001
# A job may lose this share of its time, and these seconds, if XLA turns out to gain nothing.
_RISK, _SLACK = 0.08, 0.1
# How much of a saving counts before it is made, where the steps that will make it are known of.
_TRUST = 0.7
# Planning is Python, which holds up the steps however many cores there are.
_SHARE_IN_PYTHON = 0.2
# A step that spends more than this on each op is mostly arithmetic that XLA cannot shorten.
_SECONDS_PER_SMALL_OP = 1e-4
_SHARE_LEFT_BY_ONEDNN = 0.65


@dataclasses.dataclass(frozen=True)
class Outlook:
    """What is known of the running job, such as one call of `fit`."""

    # Changes with each job.
    job: int = 0
    # How many more steps it will make at least, and whether just that many.
    steps_left: float = 0.0
    is_exact: bool = False
    # How many it will make unless a callback stops it.
    steps_planned: float = 0.0
    # What keeps its steps from being merged, as a sentence.
    why_single: str = ""


@dataclasses.dataclass
class Account:
    """What all the models of one architecture have spent in this process."""

    step_seconds: float = 0.0
    tracing_seconds: float = 0.0
    # What compiling has cost their jobs, and what XLA has saved them.
    lost: float = 0.0
    saved: float = 0.0


class Budget:
    def __init__(
        self,
        op_counts: Mapping[str, int],
        is_on_a_cpu: bool,
        account: Account,
        has_onednn: bool = False,
    ) -> None:
        """oneDNN makes the plain graph faster on a CPU, and so leaves XLA less to save."""
        self._share_left = _SHARE_LEFT_BY_ONEDNN if has_onednn else 1.0
        self._op_counts, self._is_on_a_cpu, self._account = op_counts, is_on_a_cpu, account
        self.usage, self._ops = Usage(), sum(op_counts.values())
        # The seconds that the next compilation is expected to take.
        self.cost = _SECONDS_PER_PLAN + _SECONDS_PER_OP * self._ops
        self.set_up_seconds = _SET_UP_SECONDS + _SET_UP_SECONDS_PER_OP * self._ops
        account.tracing_seconds += _TRACING_SECONDS_PER_OP * self._ops
        self._has_loops = any(op.endswith("While") for op in op_counts)
        self._job, self._seconds_of_job = -1, 0.0
        self._booked_steps = self._booked_in_xla = 0

    @property
    def expected_saving(self) -> float:
        """The share of a plain step that XLA may save, before any has been timed."""
        counts, seconds = self._op_counts, self.usage.step_seconds(in_xla=False)
        if self._has_loops or not self._is_on_a_cpu:
            return 0.35
        if any(op.startswith(("Conv2D", "Conv3D")) for op in counts):
            return 0.1 * self._share_left
        return (0.35 if seconds < _SECONDS_PER_SMALL_OP * self._ops else 0.2) * self._share_left

    def cost_with_runs(self, step_seconds: float, has_plain_results: bool) -> float:
        """A verification also runs the step, plain and in XLA, where a long loop takes no time."""
        runs = (not has_plain_results) + (0.05 if self._has_loops else 1)
        return self.cost + runs * step_seconds

    def book(self, outlook: Outlook) -> None:
        """Enters the steps so far in the account."""
        usage = self.usage
        plain, in_xla = usage.step_seconds(in_xla=False), usage.step_seconds(in_xla=True)
        if plain or in_xla:
            steps, compiled = (
                usage.steps - self._booked_steps,
                usage.steps_in_xla - self._booked_in_xla,
            )
            self._booked_steps, self._booked_in_xla = usage.steps, usage.steps_in_xla
            self._account.saved += compiled * (plain - in_xla) if plain and in_xla else 0.0
            self._account.step_seconds += steps * (plain or in_xla)
            self._seconds_of_job += steps * (plain or in_xla)
        if outlook.job != self._job:
            self._job, self._seconds_of_job = outlook.job, 0.0

    def charge(self, seconds: float, is_beside_steps: bool) -> None:
        self._account.lost += self._loss(seconds) if is_beside_steps else seconds

    def allows(
        self,
        outlook: Outlook,
        step_seconds: float,
        saving: float,
        share: float = 1.0,
        cost: float | None = None,
    ) -> bool:
        """For work that will save the part `saving` of the part `share` of the steps."""
        cost, account = self.cost if cost is None else cost, self._account
        ahead, loss = outlook.steps_left * step_seconds, self._loss(cost)
        # What has gone on for a while tends to go on as long again, unless its end is known.
        so_far, earlier = self._seconds_of_job, account.step_seconds - self._seconds_of_job
        horizon = earlier + (ahead if outlook.is_exact else max(ahead, so_far))
        # The steps that run during the work gain nothing from it.
        meanwhile = cost - loss
        likely, known = (saving * share * max(each - meanwhile, 0) for each in (horizon, ahead))
        whole_job = account.tracing_seconds + account.step_seconds + ahead
        affordable = _RISK * whole_job + _SLACK + account.saved + _TRUST * known
        return likely >= loss and account.lost + loss <= affordable

    def _loss(self, seconds: float) -> float:
        """What work costs the job, as one more thread beside the steps' one for each core."""
        contention = (1.0 if self._is_on_a_cpu else 0.5) / (host.cores() + 1)
        return seconds * (_SHARE_IN_PYTHON + (1 - _SHARE_IN_PYTHON) * contention)
