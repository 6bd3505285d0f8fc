"""Ops that XLA lists, or would be asked for, but must not be given as they are."""

from __future__ import annotations

import math
import re

import tensorflow as tf

from keras_xla_guard._graph.ir import Node

# What XLA does rightly with the states that a loop saves, and with a TensorArray of fixed size.
STACK_OPS = frozenset(
    """EmptyTensorList TensorListPushBack TensorListPopBack TensorListElementShape""".split()
)
ARRAY_OPS = frozenset(
    """TensorListReserve TensorListFromTensor TensorListGetItem TensorListSetItem TensorListStack
    TensorListGather TensorListLength TensorListElementShape TensorListResize ZerosLike
    AddN""".split()
)
# Pooling gradients that XLA refuses under op determinism, or runs in no fixed order on a GPU.
NONDETERMINISTIC_POOLING = frozenset({"MaxPoolGrad", "MaxPoolGradV2", "MaxPool3DGrad"})
# The rewrite of a pooling gradient has a few ops for each position in the window.
LARGEST_REWRITTEN_WINDOW = 64
# Results with a free sign or order, which differ between libraries; kernels that skip a check
# for a singular matrix or a bad index; state that XLA cannot share with a plain kernel; and rare
# ops that differ on ties, small values or infinity.
_UNSAFE = re.compile(
    r"""(Svd|SelfAdjointEigV2|Qr|MatrixInverse|MatrixSolve|TridiagonalSolve|ApproxTopK
    |NonMaxSuppressionV4|SparseToDense|Bincount|DenseBincount|UnravelIndex|Empty|DeviceIndex
    |SymbolicGradient|FakeParam|ControlTrigger|TensorArray\w*|Stack\w*V2|Segment\w*V2
    |(Log)?MatrixDeterminant|MaxPool(3D)?GradGrad(V2)?|Ndtri|LinSpace|DataFormatDimMap
    |AdjustSaturation|CumulativeLogsumexp
    |ResourceApply(AdaMax|(Centered)?RMSProp|Ftrl(V2)?|PowerSign|ProximalAdagrad))$""",
    re.VERBOSE,
)
# On complex numbers, XLA takes another side of a branch cut, or loses small and large values.
_UNSAFE_IF_COMPLEX = frozenset(
    """Acos Acosh Asin Asinh Atan Atanh ClipByValue Expm1 Log Log1p Pow Rsqrt RsqrtGrad Sigmoid
    SigmoidGrad Sinh Sqrt SqrtGrad Xlog1py Xlogy""".split()
)
_SCATTERS = re.compile("Segment|Scatter|Bincount|SparseToDense")


def grows_an_array(node: Node) -> bool:
    name = "resize_if_index_out_of_bounds"
    return name in node.attrs and node.attrs[name].b


def is_unsafe(node: Node) -> bool:
    if node.op in _UNSAFE_IF_COMPLEX:
        return node.dtypes[0].is_complex
    if node.op == "Cast":
        result = node.dtypes[0]
        return node.inputs[0].dtype.is_complex and (result.is_integer or result.is_bool)
    if node.op == "ResourceScatterDiv":
        return node.inputs[-1].dtype.is_complex
    if node.op == "MaxPool3D":
        # Its gradient then runs outside XLA, where oneDNN routes ties by this op's own record.
        return math.prod(node.attrs["ksize"].list.i) > LARGEST_REWRITTEN_WINDOW
    if node.op == "LRNGrad":
        return node.dtypes[0] == tf.float16
    if node.op == "EuclideanNorm":
        return node.dtypes[0].is_integer
    if node.op == "TopKV2":
        # Unsorted, the results come in the order of the plain kernel's heap.
        return not node.attrs["sorted"].b
    return bool(_UNSAFE.match(node.op))


def keeps_a_seeded_stream(node: Node) -> bool:
    """Whether the plain kernel has a place in a seeded stream that no other function can share."""
    return "seed2" in node.attrs and bool(node.attrs["seed"].i or node.attrs["seed2"].i)


def scatters_floats(node: Node) -> bool:
    """Whether XLA makes a scatter of floats of it."""
    is_inexact = any(value.dtype.is_floating or value.dtype.is_complex for value in node.inputs)
    return is_inexact and bool(_SCATTERS.search(node.op))
