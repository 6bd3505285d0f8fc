"""Kinds of ops, by the name of their type. It needs no TensorFlow."""

from __future__ import annotations

PYTHON_CALLS = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})
_VARIABLE_WRITES = (
    *("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp", "ResourceScatter"),
    *("ResourceApply", "ResourceSparseApply", "ResourceStridedSliceAssign", "Rng"),
)


def is_collective(op: str) -> bool:
    return op.startswith(("Collective", "Nccl"))


def is_cudnn_rnn(op: str) -> bool:
    return op.startswith("CudnnRNN")


def is_pipeline(op: str) -> bool:
    return "Iterator" in op or "Dataset" in op or op == "OptionalHasValue"


def writes_a_variable(op: str) -> bool:
    return op.startswith(_VARIABLE_WRITES)
