"""The slow pieces of a session's work. Each takes values and returns one, on any thread."""

from __future__ import annotations

import dataclasses

from keras_xla_guard import _host as host
from keras_xla_guard._build.executable import Executable, compile_step
from keras_xla_guard._cache.folder import plans_folder
from keras_xla_guard._choose import candidates, memory
from keras_xla_guard._choose.autotuner import Search
from keras_xla_guard._choose.choice import Choice
from keras_xla_guard._choose.memory import Entry
from keras_xla_guard._diagnose.obstacles import Unreported
from keras_xla_guard._diagnose.target import Target
from keras_xla_guard._options import Options
from keras_xla_guard._partition.plan import Policy
from keras_xla_guard._report.findings import Finding
from keras_xla_guard._run.recall import Recall
from keras_xla_guard._run.trace import Planning, Trace
from keras_xla_guard._trial.snapshot import Snapshot
from keras_xla_guard._trial.varying import foreseeably_varying
from keras_xla_guard._trial.verify import Depth, Request, Verdict, verify_and_mend


def recall_for(trace: Trace, target: Target, options: Options) -> Recall:
    key = memory.key_for(trace.graph, target, options)
    return Recall(key, trace.architecture, options.cache_dir or plans_folder())


def plan(
    trace: Trace, target: Target, options: Options, recall: Recall | None
) -> tuple[Planning, Search, Recall]:
    planning = trace.plan_for(target, options)
    if trace.has_pinned_streams:
        # Once a step has run, the plan cannot change, so sizes that will vary are split off now.
        policy = dataclasses.replace(
            planning.policy, varying=foreseeably_varying(planning.prepared)
        )
        planning = dataclasses.replace(planning, policy=policy)
    return (
        planning,
        candidates.new_search(planning.prepared),
        recall or recall_for(trace, target, options),
    )


def build(planning: Planning, choice: Choice | None, learned: Entry, needs_xla: bool) -> Executable:
    """Without a choice, as much goes into XLA as is correct, however little it is."""
    prepared = planning.prepared
    policy = learned.applied_to(planning.policy, prepared)
    if choice is not None:
        policy = candidates.policy_for(choice, prepared, policy)
    if needs_xla:
        # However small a region is, plain may have no kernel for it.
        policy = dataclasses.replace(policy, least_work=1, least_work_in_a_loop=1)
    return compile_step(prepared, policy)


def make_ready(
    executable: Executable, choice: Choice, snapshot: Snapshot, request: Request, recall: Recall
) -> tuple[Executable, Verdict]:
    executable, verdict = verify_and_mend(executable, snapshot, request)
    if verdict.only_xla_because and request.can_replan:
        return _as_stock(executable, verdict.only_xla_because, snapshot, request)
    if executable.regions:
        # Built here and not in a step, so that a fault in building it costs only speed.
        executable.program  # noqa: B018
    recall.update(lambda entry: entry.with_failures_of(executable.policy, executable.prepared))
    if verdict.approvals:
        host.release_freed_memory()
        for region, _ in verdict.approvals:
            region.store_form()
        is_compared = request.depth is Depth.COMPARE and all(
            f.id != "not-verified" for f in verdict.findings
        )
        names = [r.code_name(r.key(inputs)) for r, inputs in verdict.approvals if is_compared]
        recall.update(lambda entry: entry.with_code(choice, snapshot.signature, names))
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
    return stock, dataclasses.replace(verdict, findings=(Finding("not-verified", detail=reason),))
