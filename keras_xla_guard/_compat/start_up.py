"""How far TensorFlow has started, found without importing it."""

from __future__ import annotations

import sys


def has_read_xla_flags() -> bool:
    """It reads `TF_XLA_FLAGS` once, when it first looks for devices."""
    module = sys.modules.get("tensorflow.python.eager.context")
    runtime = module and module.context_safe()
    return getattr(runtime, "_physical_devices", None) is not None
