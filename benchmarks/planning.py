"""The guard's work on a step before its first trial, for timing it apart."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from keras_xla_guard._build.executable import Executable, compile_step
from keras_xla_guard._compat.function_hooks import TracedFunction
from keras_xla_guard._options import Options
from keras_xla_guard._runtime.trace import Trace, current_target


def plan(concrete: Any, batch: tf.Tensor) -> Executable:
    """Nothing is compiled by XLA."""
    target = current_target([batch, *concrete.captured_inputs])
    planning = Trace(TracedFunction.of(concrete)).plan_for(target, Options(mode="xla"))
    return compile_step(planning.prepared, planning.policy)


def count_ops(concrete: Any) -> int:
    return sum(1 for _ in Trace(TracedFunction.of(concrete)).graph.walk())
