"""Takes a traced step to its report."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Collection

from keras_xla_guard._compat import tf_internals
from keras_xla_guard._diagnose.requests import name_of
from keras_xla_guard._diagnose.situations import unsupported_situation
from keras_xla_guard._explain.devices import target_for
from keras_xla_guard._explain.ir_files import write_ir
from keras_xla_guard._explain.steps import TracedStep
from keras_xla_guard._explain.survey import Survey
from keras_xla_guard._options import Options
from keras_xla_guard._report.findings import Finding
from keras_xla_guard._report.functions import FunctionReport
from keras_xla_guard._report.report import Report
from keras_xla_guard._run.describe import describe
from keras_xla_guard._run.runner import fault_finding
from keras_xla_guard._run.trace import MOST_OPS, Trace
from keras_xla_guard._trace.importer import TooLargeError


def dry_run(
    name: str, step: TracedStep, device: str | None, options: Options, layers: Collection[str] = ()
) -> Report:
    """`layers` names those of the model, whether or not this step has ops of them."""
    reason = unsupported_situation(traced=step.concrete.graph)
    if reason:
        return without_a_plan(name, Finding("not-applicable", detail=reason))
    start = time.perf_counter()
    try:
        with tf_internals.unobserved():
            trace = Trace(step.concrete.graph)
            inputs = step.inputs + trace.streams.counters
            survey = Survey(*trace.prepare(target_for(device, trace, inputs), options), options)
            survey.examine(inputs)
            described = describe(name, survey)
    except TooLargeError:
        detail = f"It has more than {MOST_OPS:,} ops."
        return without_a_plan(name, Finding("too-large", detail=detail))
    except Exception as error:
        return without_a_plan(name, fault_finding(error))
    described = dataclasses.replace(
        described,
        findings=(*described.findings, *_unmatched(options, {*trace.matched_outside, *layers})),
        startup_seconds=time.perf_counter() - start,
    )
    regions = [(region, survey.examples.get(region)) for region in survey.regions_in_order()]
    writer = functools.partial(write_ir, name, survey.prepared.target.deterministic, regions)
    return Report((described,), writer)


def without_a_plan(name: str, finding: Finding) -> Report:
    writer = functools.partial(write_ir, name, False, [])
    return Report((FunctionReport(name, findings=(finding,)),), writer)


def _unmatched(options: Options, matched: set[str]) -> list[Finding]:
    names = [name for name in map(name_of, options.outside) if name not in matched]
    names = [name for name in names if tf_internals.op_def(name) is None]
    detail = f"Not found: {', '.join(map(repr, names))}."
    return [Finding("outside-unmatched", detail=detail)] if names else []
