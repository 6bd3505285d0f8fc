"""The slow pieces of a session's work. Each takes values and returns one, on any thread."""

from __future__ import annotations

import dataclasses

from keras_xla_guard import _host as host
from keras_xla_guard._build.executable import Executable, compile_step
from keras_xla_guard._cache.plan_files import Entry
from keras_xla_guard._cache.plans import Recall
from keras_xla_guard._diagnose.obstacles import Unreported
from keras_xla_guard._diagnose.target import Target
from keras_xla_guard._options import Options
from keras_xla_guard._partition.plan import Policy
from keras_xla_guard._report.findings import Finding
from keras_xla_guard._runtime import families, room
from keras_xla_guard._runtime.trace import Planning, Trace
from keras_xla_guard._schedule.variants import Variant
from keras_xla_guard._trial.cancellation import stop_if_cancelled
from keras_xla_guard._trial.mappings import NO_ROOM_FOR_CODE, has_room_for_code
from keras_xla_guard._trial.snapshot import Snapshot
from keras_xla_guard._trial.varying import foreseeably_varying
from keras_xla_guard._trial.verify import Depth, Request, Verdict, verify_and_mend


def plan(trace: Trace, target: Target, options: Options) -> Planning:
    trace.imported()
    stop_if_cancelled()
    planning = trace.plan_for(target, options)
    if trace.has_pinned_streams:
        # Once a step has run, the plan cannot change, so sizes that will vary are split off now.
        policy = dataclasses.replace(
            planning.policy, varying=foreseeably_varying(planning.prepared)
        )
        planning = dataclasses.replace(planning, policy=policy)
    return planning


def build(
    planning: Planning, variant: Variant | None, learned: Entry, needs_xla: bool
) -> Executable:
    """Without a variant, as much goes into XLA as is correct, however little it is."""
    prepared = planning.prepared
    policy = learned.applied_to(planning.policy, prepared)
    if variant is not None:
        policy = families.policy_for(variant, prepared, policy)
    if variant is not None and not needs_xla and room.may_exhaust_the_host(prepared):
        policy = policy.giving_up(prepared.graph.walk(), "XLA might need more memory than is free.")
    if not needs_xla and not has_room_for_code(prepared.target.default_device):
        policy = policy.giving_up(prepared.graph.walk(), NO_ROOM_FOR_CODE.detail)
    if needs_xla:
        # However small a region is, plain may have no kernel for it.
        policy = dataclasses.replace(policy, least_work=1, least_work_in_a_loop=1)
    return compile_step(prepared, policy)


def has_verified_code(executable: Executable, request: Request) -> bool:
    """A graph's key leaves its constants out, so only the names of its regions can tell."""
    return all(map(request.has_verified_code, executable.regions.values()))


def make_ready(
    executable: Executable, variant: Variant, snapshot: Snapshot, request: Request, recall: Recall
) -> tuple[Executable, Verdict]:
    executable, verdict = verify_and_mend(executable, snapshot, request)
    stop_if_cancelled()
    if verdict.only_xla_because and request.can_replan:
        return _as_stock(executable, verdict.only_xla_because, snapshot, request)
    if executable.regions:
        # Built here and not in a step, so that a fault in building it costs only speed.
        executable.program  # noqa: B018
    recall.update(lambda entry: entry.with_failures_of(executable.policy, executable.prepared))
    if verdict.approvals:
        host.release_freed_memory()
        is_compared = request.depth is Depth.COMPARE and not verdict.is_unverified
        names = [r.code_name(r.key(inputs)) for r, inputs in verdict.approvals if is_compared]
        recall.update(lambda entry: entry.with_code(variant, snapshot.signature, names))
    return executable, verdict


def _as_stock(
    executable: Executable, reason: str, snapshot: Snapshot, request: Request
) -> tuple[Executable, Verdict]:
    """The plan for a step that plain cannot run. Only an op that XLA refuses stays outside."""
    kept = {
        n: why for n, why in executable.policy.excluded.items() if why is not Unreported.BY_CHOICE
    }
    stock = compile_step(executable.prepared, Policy(kept, is_stock=True))
    request = Request(Depth.COMPILE, request.max_shapes)
    stock, verdict = verify_and_mend(stock, snapshot, request)
    findings = (Finding("not-verified", detail=reason),)
    return stock, dataclasses.replace(verdict, findings=findings, is_unverified=True)
