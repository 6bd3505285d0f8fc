"""Ops that XLA lists, or would be asked for, but must not be given as they are."""

from __future__ import annotations

import re

from keras_xla_guard._graph.ir import Node

# What XLA does rightly with the states that a loop saves, and with a TensorArray of fixed size.
STACK_OPS = frozenset(
    """EmptyTensorList TensorListPushBack TensorListPopBack TensorListElementShape""".split()
)
ARRAY_OPS = frozenset(
    """TensorListReserve TensorListFromTensor TensorListGetItem TensorListSetItem TensorListStack
    TensorListLength TensorListElementShape TensorListResize ZerosLike AddN""".split()
)
# Pooling gradients that XLA refuses under op determinism, or runs in no fixed order on a GPU.
NONDETERMINISTIC_POOLING = frozenset({"MaxPoolGrad", "MaxPoolGradV2", "MaxPool3DGrad"})
# Results with a free sign or order, which differ between libraries; kernels that skip a check
# for a singular matrix or a bad index; and state that XLA cannot share with a plain kernel.
_UNSAFE = re.compile(
    r"""(Svd|SelfAdjointEigV2|Qr|MatrixInverse|MatrixSolve|TridiagonalSolve|ApproxTopK
    |NonMaxSuppressionV4|SparseToDense|Bincount|DenseBincount|UnravelIndex|Empty|DeviceIndex
    |SymbolicGradient|FakeParam|ControlTrigger|TensorArray\w*|Stack\w*V2|Segment\w*V2)$""",
    re.VERBOSE,
)


def grows_an_array(node: Node) -> bool:
    name = "resize_if_index_out_of_bounds"
    return name in node.attrs and node.attrs[name].b


def is_unsafe(node: Node) -> bool:
    return bool(_UNSAFE.match(node.op))


def keeps_a_seeded_stream(node: Node) -> bool:
    """Whether the plain kernel has a place in a seeded stream that no other function can share."""
    return "seed2" in node.attrs and bool(node.attrs["seed"].i or node.attrs["seed2"].i)
