"""Asks TensorFlow's registry which ops have kernels, in XLA and outside it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

import tensorflow as tf

from keras_xla_guard._compat import tf_internals
from keras_xla_guard._graph.ir import Node


class _Kernel(NamedTuple):
    constraints: Mapping[str, frozenset[int]]
    in_host_memory: frozenset[str]


def has_xla_kernel(node: Node, device_type: str) -> bool:
    return any(_fits(node, each) for each in _kernels(node.op, f"XLA_{device_type}_JIT"))


def lacks_only_the_dtype(node: Node, device_type: str) -> bool:
    return bool(_kernels(node.op, f"XLA_{device_type}_JIT"))


def has_plain_kernel(node: Node, device_type: str) -> bool:
    return bool(_plain_kernels(node, device_type))


def plain_device_type(node: Node, device_type: str, deterministic: bool) -> str:
    """Whose kernel runs `node` without XLA, and so decides what a bad index does."""
    # A build without GPU kernels can still plan for a GPU, but cannot tell the exceptions.
    if device_type != "GPU" or not _kernels("MatMul", "GPU"):
        return device_type
    # Under op determinism, a GPU's scatter kernels copy their inputs and call the CPU's.
    if deterministic and node.op.startswith(("ScatterNd", "TensorScatter", "ResourceScatter")):
        return "CPU"
    # So do those for an integer variable, always.
    is_row_scatter = node.op.startswith("ResourceScatter") and "Nd" not in node.op
    if is_row_scatter and node.inputs[2].dtype.is_integer:
        return "CPU"
    # An int32 kernel that keeps its results in host memory is the CPU's under another name.
    results = {output.name for output in tf_internals.op_def(node.op).output_arg}
    kernels = _plain_kernels(node, device_type)
    return "CPU" if all(results & kernel.in_host_memory for kernel in kernels) else device_type


def _plain_kernels(node: Node, device_type: str) -> list[_Kernel]:
    # A GPU falls back on the kernels that are registered for any device.
    candidates = (_kernels(node.op, device) for device in (device_type, "DEFAULT"))
    fitting = ([kernel for kernel in each if _fits(node, kernel)] for each in candidates)
    return next(filter(None, fitting), [])


@functools.cache
def _kernels(op_type: str, device: str) -> list[_Kernel]:
    tf.constant(0.0)  # The XLA lists stay empty until an eager op has run.
    return [
        _Kernel(
            {each.name: frozenset(each.allowed_values.list.type) for each in kernel.constraint},
            frozenset(kernel.host_memory_arg),
        )
        for kernel in tf_internals.registered_kernels(op_type)
        if kernel.device_type == device
    ]


def _fits(node: Node, kernel: _Kernel) -> bool:
    for name, allowed in kernel.constraints.items():
        if name in node.attrs:
            attr = node.attrs[name]
            types = [attr.type] if attr.WhichOneof("value") == "type" else attr.list.type
            # Lists of lists and lists of optionals are judged with their containers.
            if not allowed.issuperset(t for t in types if t != tf.variant.as_datatype_enum):
                return False
    return True
