"""Asks TensorFlow's registry which ops XLA has kernels for."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import tensorflow as tf

from keras_xla_guard._compat import tf_internals
from keras_xla_guard._graph.ir import Node

Constraints = Mapping[str, frozenset[int]]


def has_xla_kernel(node: Node, device_type: str) -> bool:
    return any(_fits(node, each) for each in _kernels(node.op, f"XLA_{device_type}_JIT"))


def lacks_only_the_dtype(node: Node, device_type: str) -> bool:
    return bool(_kernels(node.op, f"XLA_{device_type}_JIT"))


@functools.cache
def _kernels(op_type: str, device: str) -> list[Constraints]:
    tf.constant(0.0)  # The XLA lists stay empty until an eager op has run.
    return [
        {each.name: frozenset(each.allowed_values.list.type) for each in kernel.constraint}
        for kernel in tf_internals.registered_kernels(op_type)
        if kernel.device_type == device
    ]


def _fits(node: Node, constraints: Constraints) -> bool:
    for name, allowed in constraints.items():
        if name in node.attrs:
            attr = node.attrs[name]
            types = [attr.type] if attr.WhichOneof("value") == "type" else attr.list.type
            # Lists of lists and lists of optionals are judged with their containers.
            if not allowed.issuperset(t for t in types if t != tf.variant.as_datatype_enum):
                return False
    return True
