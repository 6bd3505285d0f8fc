"""XLA's own operations, for rewrites. `tf.raw_ops` does not export them."""

from __future__ import annotations

import importlib
from typing import Any


def _ops() -> Any:
    return importlib.import_module("tensorflow.compiler.tf2xla.ops.gen_xla_ops")


def dynamic_slice(x: Any, starts: Any, sizes: Any) -> Any:
    return _ops().xla_dynamic_slice(x, starts, sizes)


def dynamic_update_slice(x: Any, update: Any, starts: Any) -> Any:
    return _ops().xla_dynamic_update_slice(x, update, starts)


def pad(x: Any, filler: Any, before: Any, after: Any, between: Any) -> Any:
    return _ops().xla_pad(x, filler, before, after, between)


def barrier(x: Any) -> Any:
    """`x`, computed once: XLA does not fuse its making into the ops that use it."""
    return _ops().xla_optimization_barrier([x])[0]
