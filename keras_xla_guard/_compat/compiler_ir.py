"""TensorFlow's private way to the compiler IR of a registered function.

The public way needs a `tf.function`, and draws a random number to find its device.
"""

from __future__ import annotations

import importlib

import tensorflow as tf


def function_ir(
    name: str, inputs: list[tf.Tensor], stage: str, device: str, platform: str | None = None
) -> str:
    """A `platform`, such as "GPU", overrides `device`, and need not be on this machine."""
    runtime = importlib.import_module("tensorflow.python.eager.context").context()
    text = runtime.get_compiler_ir(
        device_name=device,
        platform_name=platform,
        function_name=name,
        flat_args=inputs,
        captured_inputs=[],
        stage=stage,
    )
    return text.decode()
