"""Ops in which each row of the result depends on that row of the inputs alone."""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._graph import slices
from keras_xla_guard._rewrite.padding.walk import At, handles
from keras_xla_guard._rewrite.templates import Declined

ELEMENTWISE = """
    Abs Acos Acosh Add AddN AddV2 Angle Asin Asinh Atan Atan2 Atanh BiasAdd BitwiseAnd BitwiseOr
    BitwiseXor Cast Ceil CheckNumerics CheckNumericsV2 ClipByValue Complex ComplexAbs Conj Cos Cosh
    Digamma Div DivNoNan Elu EluGrad Equal Erf Erfc Erfinv Exp Expm1 Floor FloorDiv FloorMod Greater
    GreaterEqual Identity Imag Inv Invert IsFinite IsInf IsNan LeakyRelu LeakyReluGrad LeftShift
    Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mod Mul MulNoNan
    Neg NotEqual OnesLike Pow PreventGradient Real RealDiv Reciprocal ReciprocalGrad Relu Relu6
    Relu6Grad ReluGrad RightShift Rint Round Rsqrt RsqrtGrad Select SelectV2 Selu SeluGrad Sigmoid
    SigmoidGrad Sign Sin Sinh Snapshot Softplus SoftplusGrad Softsign SoftsignGrad Sqrt SqrtGrad
    Square SquaredDifference StopGradient Sub Tan Tanh TanhGrad TruncateDiv TruncateMod Xdivy
    Xlog1py Xlogy ZerosLike"""


@handles(ELEMENTWISE)
def elementwise(at: At) -> None:
    places = range(len(at.inputs))
    padded = [place for place in places if at.count(place)]
    if len(places) > 1:
        rank = max(at.rank(place) for place in places)
        for place in places:
            spans_rows = at.rank(place) == rank or (at.node.op == "Select" and at.rank(place) > 0)
            if place in padded and not spans_rows:
                raise Declined(f"{at.node.op} would move the padding off the first axis")
            if place not in padded and spans_rows and not _broadcasts_one_row(at, place):
                raise Declined(f"{at.node.op} joins it with a tensor of another size")
    at.mark_padded(at.shared_count(*padded))


def _broadcasts_one_row(at: At, place: int) -> bool:
    """The ops named here broadcast nothing, so plain refuses any other number of true rows."""
    op = at.node.op
    return at.inputs[place].shape[0] == 1 and not (op in ("AddN", "Select") or op.endswith("Grad"))


@handles("IdentityN")
def identities(at: At) -> None:
    for place in range(len(at.inputs)):
        count = at.count(place)
        if count is not None:
            at.mark_padded(count, place)


@handles("Assert")
def assertion(at: At) -> None:
    """Its other inputs only word the message, which the plain form raises."""
    if at.count(0):
        raise at.refusal()


@handles("Rank")
def rank(at: At) -> None:
    """Padding does not change it."""


@handles("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits")
def cross_entropy(at: At) -> None:
    at.mark_padded(at.shared_count(0, 1))


@handles("InTopKV2")
def in_top_k(at: At) -> None:
    at.only_padded(0, 1)
    at.mark_padded(at.shared_count(0, 1))


def _keeps_rows(at: At, is_safe: bool, place: int = 0) -> None:
    if not is_safe:
        raise at.refusal()
    at.only_padded(place)
    at.mark_padded(at.shared_count(place))


@handles("Softmax LogSoftmax")
def softmax(at: At) -> None:
    if at.rank(0) == 1:
        at.fill_padding(0, float("-inf"))
    _keeps_rows(at, True)


@handles("TopKV2")
def along_the_last_axis(at: At) -> None:
    _keeps_rows(at, at.rank(0) > 1)


@handles("ArgMax ArgMin ReverseV2")
def along_given_axes(at: At) -> None:
    axes = tf.nest.flatten(at.constant(1))
    _keeps_rows(at, all(axis % at.rank(0) for axis in axes))


@handles("Cumsum Cumprod")
def running_total(at: At) -> None:
    at.fill_padding(0, int(at.node.op == "Cumprod"))
    _keeps_rows(at, True)


@handles("OneHot")
def one_hot(at: At) -> None:
    _keeps_rows(at, at.attr("axis") != 0)


@handles("ExpandDims")
def expand_dims(at: At) -> None:
    (axis,) = tf.nest.flatten(at.constant(1))
    _keeps_rows(at, axis % (at.rank(0) + 1) != 0)


@handles("Squeeze")
def squeeze(at: At) -> None:
    axes = at.attr("squeeze_dims")
    _keeps_rows(at, bool(axes) and all(axis % at.rank(0) for axis in axes))


@handles("Transpose")
def transpose(at: At) -> None:
    _keeps_rows(at, at.constant(1)[0] == 0)


@handles("Unpack")
def unpack(at: At) -> None:
    _keeps_rows(at, at.attr("axis") % at.rank(0) != 0)


@handles("Split")
def split(at: At) -> None:
    _keeps_rows(at, at.constant(0) % at.rank(1) != 0, place=1)


@handles("SplitV")
def split_unevenly(at: At) -> None:
    _keeps_rows(at, at.constant(2) % at.rank(0) != 0)


@handles("Pad PadV2")
def pad(at: At) -> None:
    _keeps_rows(at, at.constant(1)[0] == [0, 0])


@handles("Pack")
def pack(at: At) -> None:
    if at.attr("axis") % (at.rank(0) + 1) == 0:
        raise at.refusal()
    at.mark_padded(at.shared_count(*range(len(at.inputs))))


def takes_every_row(at: At, strides_place: int, rank: int) -> bool:
    strides = at.constant(strides_place)
    first, *others = slices.entries(at.node, len(strides))
    if first.kind == "ellipsis":
        return sum(entry.kind != "new" for entry in others) < rank
    return first.kind == "range" and not first.has_begin and not first.has_end and strides[0] == 1


@handles("StridedSlice")
def strided_slice(at: At) -> None:
    _keeps_rows(at, takes_every_row(at, 3, at.rank(0)))


@handles("Conv2D DepthwiseConv2dNative Conv3D MaxPool AvgPool")
def per_image(at: At) -> None:
    _keeps_rows(at, True)
