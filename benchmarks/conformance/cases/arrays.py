"""Ops that make, measure or rearrange tensors, at places that do not depend on the data."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from benchmarks.conformance.case import (
    EXACT,
    FLOATS,
    Case,
    Input,
    case,
    data,
    indices,
    raw,
)

# These ops only copy, so one type of each kind and width stands for the others.
_TYPES = ("float32", "bfloat16", "complex64", "int64", "uint8", "bool")
_TABLE, _IMAGES, _SQUARES = data(5, 7), data(4, 4, 6, 4), data(2, 5, 5)
_MARGINS = [[1, 2], [2, 0]]
_BLOCKS = [[0, 0], [1, 1]]
_BAND = {"k": (-1, 2)}


def _copying(title: str, function: Callable[..., Any], *inputs: Input) -> Case:
    return case(title, function, *inputs, dtypes=_TYPES, **EXACT)


def _moving(op: str, *inputs: Input, **attrs: Any) -> Case:
    return _copying(op, raw(op, **attrs), *inputs)


def _padding(op: str, x: Input, **attrs: Any) -> Case:
    """XLA would compile again for each padding value, so that one is a constant."""
    return _copying(op, lambda x: raw(op, **attrs, **_BAND)(x, tf.cast(1, x.dtype)), x)


def _of_shapes(title: str, function: Callable[..., Any]) -> Case:
    """An op on sizes, of which XLA works out the result as it compiles."""
    return case(
        title, lambda x: [-x, function(tf.raw_ops.Shape(input=x))], _TABLE, dtypes=("int32",)
    )


CASES = [
    *(
        _copying(op, lambda x, op=op: tf.reverse(raw(op)(x), [0]), _TABLE)
        for op in ("Identity", "Snapshot", "StopGradient", "PreventGradient")
    ),
    _copying("IdentityN", lambda x: tf.identity_n([tf.reverse(x, [0]), x]), _TABLE),
    _moving("PlaceholderWithDefault", _TABLE, shape=[5, 7]),
    _moving("EnsureShape", _TABLE, shape=[5, 7]),
    _moving("Reshape", _TABLE, shape=[7, -1]),
    _moving("ExpandDims", _TABLE, axis=1),
    _moving("Squeeze", data(5, 1, 7)),
    _moving("Transpose", _IMAGES, perm=[2, 0, 3, 1]),
    _moving("ConjugateTranspose", _TABLE, perm=[1, 0]),
    _moving("BroadcastTo", data(5, 1), shape=[2, 5, 7]),
    _moving("Tile", _TABLE, multiples=[2, 3]),
    _moving("Fill", data(), dims=[3, 4]),
    _moving("Reverse", _TABLE, dims=[False, True]),
    _moving("ReverseV2", _TABLE, axis=[-1]),
    _moving("Unpack", _TABLE, num=5),
    _moving("Split", _IMAGES, axis=2, num_split=3),
    _moving("SplitV", _TABLE, size_splits=[2, -1, 1], axis=1, num_split=3),
    _moving("Slice", _TABLE, begin=[1, 2], size=[-1, 3]),
    _copying("StridedSlice StridedSliceGrad", lambda x: x[::-2, None, 1:9:3], _TABLE),
    _moving("TensorStridedSliceUpdate", _TABLE, data(2, 7), begin=[1], end=[5], strides=[2]),
    _copying("Pack", lambda *parts: tf.stack(parts, 1), _TABLE, _TABLE),
    _copying("ConcatV2", lambda *parts: tf.concat(parts, -1), _TABLE, _TABLE),
    _copying("Concat", lambda *parts: raw("Concat")(1, parts), _TABLE, _TABLE),
    _moving("Pad", _TABLE, paddings=_MARGINS),
    _moving("PadV2", _TABLE, data(), paddings=_MARGINS),
    *(
        _copying(
            f"MirrorPad MirrorPadGrad/{mode}",
            raw("MirrorPad", paddings=_MARGINS, mode=mode),
            _TABLE,
        )
        for mode in ("REFLECT", "SYMMETRIC")
    ),
    _moving("DepthToSpace", _IMAGES, block_size=2),
    _moving("SpaceToDepth", _IMAGES, block_size=2),
    _moving("BatchToSpace", _IMAGES, crops=_BLOCKS, block_size=2),
    _moving("SpaceToBatch", _IMAGES, paddings=_BLOCKS, block_size=2),
    _moving("BatchToSpaceND", _IMAGES, block_shape=[2, 2], crops=_BLOCKS),
    _moving("SpaceToBatchND", _IMAGES, block_shape=[2, 4], paddings=_BLOCKS),
    _moving("Diag", data(7)),
    _moving("DiagPart", data(5, 5)),
    _moving("MatrixDiag", _TABLE),
    _moving("MatrixDiagPart", _SQUARES),
    _moving("MatrixSetDiag", _SQUARES, data(2, 5)),
    *(
        each
        for version in ("V2", "V3")
        for each in (
            _padding(f"MatrixDiag{version}", data(4, 5), num_rows=5, num_cols=5),
            _padding(f"MatrixDiagPart{version}", _SQUARES),
            _moving(f"MatrixSetDiag{version}", _SQUARES, data(2, 4, 5), **_BAND),
        )
    ),
    _moving("MatrixBandPart", _SQUARES, indices(below=3), indices(below=3)),
    *(
        _copying(op, lambda *parts, op=op: raw(op)([[3, 0], [1, 2]], parts), *[data(2, 7)] * 2)
        for op in ("DynamicStitch", "ParallelDynamicStitch")
    ),
    _copying(
        "DynamicStitch/repeated",
        lambda *parts: tf.dynamic_stitch([[2, 0], [1, 2]], parts),
        *[data(2, 7)] * 2,
    ),
    *(
        case(
            f"Range/{limit} by {step}",
            lambda x, bounds=(0, limit, step): x * tf.range(*tf.unstack(tf.cast(bounds, x.dtype))),
            data(),
            dtypes=dtypes,
            gradient=False,
        )
        for limit, step, dtypes in [
            (-20, -3, ("float32", "int32", "int64")),
            (3, 0.1, FLOATS[:2]),
            (3000, 0.7, FLOATS[:2]),
        ]
    ),
    case("LinSpace", raw("LinSpace", num=11), data(), data(), gradient=False),
    case(
        "Empty",
        lambda x: x + raw("Empty", dtype=x.dtype, init=True)([5, 7]),
        _TABLE,
        dtypes=("float32",),
    ),
    _of_shapes("Shape Const", lambda shape: shape + 1),
    _of_shapes("ShapeN", lambda shape: raw("ShapeN")([shape, shape])),
    _of_shapes("Size", raw("Size")),
    _of_shapes("Rank", raw("Rank")),
    _of_shapes("BroadcastArgs", lambda shape: raw("BroadcastArgs")(shape, [3, 1, 1])),
    _of_shapes("BroadcastGradientArgs", lambda shape: raw("BroadcastGradientArgs")(shape, [1])),
    _of_shapes("ConcatOffset", lambda shape: raw("ConcatOffset")(1, [shape, shape])),
    _of_shapes("ListDiff", lambda shape: raw("ListDiff")([7, 3, 5, 3], shape)),
    _of_shapes("InvertPermutation", lambda shape: raw("InvertPermutation")((7 - shape) // 2)),
    case("DataFormatDimMap", raw("DataFormatDimMap"), indices(9, below=4), dtypes=("int32",)),
    case("DataFormatVecPermute", raw("DataFormatVecPermute"), data(4), dtypes=("int32", "int64")),
]
