"""Saves the HLO of each workload's step: stock XLA's, and the guard's."""

from __future__ import annotations

import argparse
import functools
import runpy
from collections.abc import Callable, Iterator
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras.src.trainers import data_adapters

from benchmarks import workloads
from benchmarks.catalogue import WORKLOADS
from benchmarks.gpu import files, large_models
from benchmarks.gpu.lowering import GPU, Call
from keras_xla_guard._build.executable import compile_step
from keras_xla_guard._compat.function_hooks import TracedFunction
from keras_xla_guard._explain.devices import target_for
from keras_xla_guard._explain.steps import TracedStep, trace_call, trace_function, trace_model
from keras_xla_guard._graph import op_types
from keras_xla_guard._graph.evaluate import run_node
from keras_xla_guard._graph.ir import Value
from keras_xla_guard._options import Options
from keras_xla_guard._partition.plan import RegionPlan
from keras_xla_guard._runtime.trace import Trace
from keras_xla_guard._trace.importer import import_graph

_MOST_FLOATS_CARRIED = 4096
# For each name, the builder of its job, and the step.
_STEPS: dict[str, tuple[Callable[[workloads.Rng], workloads.Job], str]] = {
    **{
        each.name: (getattr(workloads, each.builder), "train" if each.call == "fit" else "predict")
        for each in WORKLOADS
        if each.replicas == 1
    },
    "bert-layer": (large_models.bert_layer, "train"),
    "bert-layer-float16": (
        functools.partial(large_models.bert_layer, policy="mixed_float16"),
        "train",
    ),
    "resnet-stem": (large_models.resnet_stem, "train"),
    "large-embedding": (large_models.large_embedding, "train"),
}
Forms = dict[str, list[files.Program]]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.record_steps", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=_STEPS, default=_STEPS, metavar="NAME")
    parser.add_argument("--cases", nargs="+", type=Path, help="files to record instead")
    parser.add_argument("--deterministic", action="store_true", help="plan under op determinism")
    args = parser.parse_args()
    if args.deterministic:
        tf.config.experimental.enable_op_determinism()
    for each in args.cases or args.only:
        keras.utils.set_random_seed(0)
        try:
            forms = _record_case(each) if args.cases else _record_workload(each)
        except Exception as error:
            print(f"{each} was not recorded: {error!s:.200}", flush=True)
            continue
        files.write(args.folder / f"{Path(each).stem}.xz", forms)
        print(each, {form: len(programs) for form, programs in forms.items()}, flush=True)


def _record_workload(name: str) -> Forms:
    """Stock XLA has no programs where it cannot lower the step."""
    build, step = _STEPS[name]
    job = build(np.random.default_rng(0))
    optimizer = keras.optimizers.get(job.optimizer)
    optimizer.learning_rate = job.learning_rate
    job.model.compile(optimizer, job.loss, metrics=list(job.metrics), jit_compile=False)
    batch = next(iter(job.data))
    batch = batch if step == "train" else batch[:1]
    forms = {
        "guard": [_program(call, True) for call in _regions(trace_model(job.model, step, batch))]
    }
    try:
        # Only a trace in XLA's context has loops whose gradients stock XLA can lower.
        stock = tf.function(getattr(job.model, f"{step}_step"), jit_compile=True, autograph=False)
        traced = trace_call(stock, (batch,))
        whole = Call(import_graph(traced.concrete.graph), traced.inputs, ())
        forms["stock"] = [_program(whole, has_flag=False)]
    except (ValueError, tf.errors.OpError) as error:
        print(f"Stock XLA: {error!s:.200}")
    return forms


def _record_case(path: Path) -> Forms:
    """The file has `build(jit_compile)`, which returns a model and the arguments of `fit`, or
    `build_step(wrap)`, which returns a wrapped step and its batches.
    """
    case = runpy.run_path(str(path))
    if "build_step" in case:
        step, batches, *_ = case["build_step"](tf.function)
        traced = trace_function(step, tuple(next(iter(batches))), {})
    else:
        model, arguments = case["build"](False)
        given = {key: arguments[key] for key in ("x", "y", "batch_size") if key in arguments}
        batch = next(iter(data_adapters.get_data_adapter(**given).get_tf_dataset()))
        traced = trace_model(model, "train", batch if isinstance(batch, tuple) else (batch,))
    keras.config.set_dtype_policy("float32")
    return {"guard": [_program(call, has_flag=True) for call in _regions(traced)]}


def _regions(traced: TracedStep) -> Iterator[Call]:
    """Runs the step plain as far as its last region, to find the inputs of each."""
    trace = Trace(TracedFunction.of(traced.concrete))
    if any(map(op_types.is_collective, trace.scan.op_counts)):
        raise ValueError("its replicas cannot be run one after another")
    target, here = target_for(GPU, traced.inputs)
    states = trace.stream_states(here)
    planning = trace.plan_for(target, Options(mode="xla"))
    executable, graph = compile_step(planning.prepared, planning.policy), planning.prepared.graph
    values = dict(zip(map(Value, graph.args), states.after(traced.inputs), strict=True))
    units = executable.plan.schedules[graph]
    last = max((i for i, unit in enumerate(units) if isinstance(unit, RegionPlan)), default=-1)
    for unit in units[: last + 1]:
        region = executable.regions[unit] if isinstance(unit, RegionPlan) else None
        inputs = [
            values[each] if each in values else run_node(each.node, [])[0]
            for each in (region or unit).inputs
        ]
        if region:
            yield Call.of(region, inputs)
        if unit is not units[last] and (region or unit.op != "NoOp"):
            outputs = region.plain(inputs) if region else run_node(unit, inputs)
            values.update(zip(unit.outputs, outputs, strict=True))


def _program(call: Call, has_flag: bool) -> files.Program:
    return files.Program(call.hlo(), [list(map(_carried, call.arguments))], call.updated, has_flag)


def _carried(tensor: tf.Tensor) -> bytes | files.Noise:
    array = np.asarray(tensor)
    if tensor.dtype.is_floating and array.size > _MOST_FLOATS_CARRIED:
        return files.Noise(float(array.mean(dtype="float64")), float(array.std(dtype="float64")))
    return array.tobytes()


if __name__ == "__main__":
    main()
