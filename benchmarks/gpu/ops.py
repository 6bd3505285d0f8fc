"""The sweep of XLA's ops, with the regions run on another machine.

`record` saves each region and its batches. `replay_ops` runs them there. `compare` then runs the
sweep, with those results in place of this machine's XLA.
"""

from __future__ import annotations

import argparse
import collections
import functools
import hashlib
from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks.conformance import workers
from benchmarks.conformance.case import Probe
from benchmarks.conformance.cases import families
from benchmarks.conformance.forms import PlainForm, XlaForm
from benchmarks.conformance.probing import Result, Status, run_probe
from benchmarks.gpu import files
from benchmarks.gpu.lowering import GPU, Call
from keras_xla_guard._build.region import Region
from keras_xla_guard._diagnose.target import Target
from keras_xla_guard._explain.devices import target_for


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.ops", description=__doc__)
    parser.add_argument("action", choices=("record", "compare"))
    parser.add_argument("folder", type=Path, help="of the recordings, or of their results")
    parser.add_argument("--dtypes", nargs="+", default=("float32", "float16", "int32"))
    parser.add_argument("--only", nargs="+", metavar="NAME", help="such as images, or SqrtGrad")
    args = parser.parse_args()
    probes = [
        probe
        for family, cases in families().items()
        for case in cases
        if not args.only or {family, case.name, *case.ops}.intersection(args.only)
        for probe in case.probes()
        if probe.dtype in args.dtypes
    ]
    tf.get_logger().setLevel("ERROR")  # It takes each probe for a needless retrace.
    run = functools.partial(_record if args.action == "record" else _compare, args.folder)
    counts = collections.Counter[str]()
    for probe, result in zip(probes, workers.run_apart(probes, run), strict=True):
        for kind, example in result.unexplained.items():
            print(f"{probe}, {kind}: {example}", flush=True)
        counts[f"functions, {result.status.name}"] += 1
        counts["functions with an unexplained difference"] += bool(result.unexplained)
        counts["batches compared"] += result.compared
    print(*(f"{name}: {count:,}" for name, count in counts.items() if count), sep="\n")


def _record(folder: Path, probe: Probe) -> Result:
    programs: dict[tuple, files.Program] = {}
    result = run_probe(probe, functools.partial(_Recorder, programs))
    if programs:
        files.write(_path(folder, probe), programs)
    return Result(result.status, unexplained=result.unexplained if not programs else {})


def _compare(folder: Path, probe: Probe) -> Result:
    if not _path(folder, probe).exists():
        return Result(Status.NO_REGION)
    results = files.read(_path(folder, probe))
    if isinstance(results, str):
        return Result(Status.REFUSED, unexplained={"refused": results})
    return run_probe(probe, functools.partial(_Replayed, results))


def _path(folder: Path, probe: Probe) -> Path:
    return folder / f"{hashlib.sha256(str(probe).encode()).hexdigest()[:16]}.xz"


class _GpuForm(XlaForm):
    def _target(self, inputs: list[tf.Tensor]) -> Target:
        return target_for(GPU, inputs)[0]


class _Recorder(_GpuForm):
    """It has no results to go on with, so it says of each batch that a condition has failed."""

    def __init__(self, programs: dict[tuple, files.Program], plain: PlainForm) -> None:
        super().__init__(plain)
        self._programs = programs
        self.has_regions = len(self._executable.regions) == 1

    def _run(self, region: Region, inputs: list[tf.Tensor]) -> tuple[list[tf.Tensor], int]:
        call, key = Call.of(region, inputs), tuple(region.key(inputs))
        if key not in self._programs:
            self._programs[key] = files.Program(call.hlo(), [], call.updated, has_flag=True)
        self._programs[key].calls.append(_contents(call))
        return [], 1


class _Replayed(_GpuForm):
    def __init__(self, results: dict[tuple, dict[bytes, list]], plain: PlainForm) -> None:
        super().__init__(plain)
        self._results = results

    def _run(self, region: Region, inputs: list[tf.Tensor]) -> tuple[list[tf.Tensor], int]:
        call = Call.of(region, inputs)
        stored = self._results[tuple(region.key(inputs))][files.digest(_contents(call))]
        dtypes = [each.dtype for each in region.lowered.graph.results]
        dtypes += [call.arguments[place].dtype for place in call.updated]
        tensors = [
            tf.constant(np.frombuffer(content, dtype.as_numpy_dtype).reshape(shape))
            for (shape, content), dtype in zip(stored, dtypes, strict=True)
        ]
        count = len(region.lowered.graph.results)
        for handle, new in zip(call.handles, tensors[count:], strict=True):
            tf.raw_ops.AssignVariableOp(resource=handle, value=new)
        return tensors[: count - 1], int(tensors[count - 1])


def _contents(call: Call) -> list[bytes]:
    return [np.asarray(each).tobytes() for each in call.arguments]


if __name__ == "__main__":
    main()
