"""Ops that read or write at places that come from the data."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from benchmarks.conformance.case import (
    EVERY_TYPE,
    EXACT,
    FLOATS,
    case,
    data,
    each_of,
    indices,
    raw,
)

_TYPES = ("float32", "bfloat16", "complex64", "int64", "bool")
_COPIES = {"dtypes": _TYPES, **EXACT}
_TABLE, _UPDATES = data(9, 7), data(5, 7)
_ROWS, _POINTS = indices(5, below=9), indices(5, 1, below=9)


def _kept_rows(x: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.boolean_mask(x, scores > 0), 0)


def _distinct(op: str, x: tf.Tensor) -> list[tf.Tensor]:
    values, places = raw(op)(x, *[[0]] * (op == "UniqueV2"))
    return [tf.gather(values, places), places]


CASES = [
    *each_of("Gather", _TABLE, _ROWS, **_COPIES),
    *(
        case(
            f"GatherV2/{dtype} indices",
            raw("GatherV2", axis=1),
            *(_TABLE, indices(2, 3, below=7, dtype=dtype)),
            **_COPIES,
        )
        for dtype in ("int16", "int32", "int64")
    ),
    case(
        "GatherV2/batched",
        raw("GatherV2", axis=1, batch_dims=1),
        *(_TABLE, indices(9, 2, below=7)),
        **_COPIES,
    ),
    *each_of("GatherNd", _TABLE, indices(5, 2, below=7), **_COPIES),
    case("ScatterNd", raw("ScatterNd", shape=[9, 7]), _POINTS, _UPDATES, dtypes=EVERY_TYPE),
    *each_of("TensorScatterAdd TensorScatterSub", _TABLE, _POINTS, _UPDATES, dtypes=EVERY_TYPE),
    *each_of(
        "TensorScatterMax TensorScatterMin TensorScatterUpdate",
        *(_TABLE, _POINTS, _UPDATES),
        dtypes=EVERY_TYPE,
        **EXACT,
    ),
    *(
        case(
            f"OneHot/{depth} classes, {dtype} labels",
            raw("OneHot", depth=depth, axis=axis),
            *(indices(11, below=5, dtype=dtype), data(), data()),
            dtypes=("float32", "int32", "bool"),
            gradient=False,
            **EXACT,
        )
        for dtype in ("uint8", "int8", "int32", "int64")
        for depth, axis in [(5, 0), (300, -1)]
    ),
    case(
        "ReverseSequence", raw("ReverseSequence", seq_dim=1), _TABLE, indices(9, below=8), **_COPIES
    ),
    *(
        case(f"Roll/{dtype}", raw("Roll", axis=axis), _TABLE, shift, **_COPIES)
        for dtype, axis in [("int32", [1, 0]), ("int64", [-1, -1])]
        for shift in [indices(2, below=7, dtype=dtype)]
    ),
    case("StridedSlice/moving", lambda x, at: x[at], _TABLE, indices(below=9), **_COPIES),
    case("Slice/moving", raw("Slice", size=[2, 3]), _TABLE, indices(2, below=4), **_COPIES),
    case(
        "SparseToDense",
        raw("SparseToDense", output_shape=[30]),
        indices(5, 1, below=5, arrange=lambda steps: np.cumsum(steps + 1, 0)),
        *(data(5), data()),
        **_COPIES,
    ),
    case("UnravelIndex", raw("UnravelIndex", dims=[3, 4]), data(5), dtypes=("int32",)),
    case("Where", _kept_rows, _TABLE, data(9, dtype="float32"), dtypes=(*FLOATS, "int32")),
    case(
        "Where/of numbers",
        lambda x: tf.reduce_sum(tf.where(x), 0),
        _TABLE,
        dtypes=("float32", "int32", "bool"),
    ),
    *(
        case(op, lambda x, op=op: _distinct(op, x), data(23), gradient=False, **EXACT)
        for op in ("Unique", "UniqueV2")
    ),
    case(
        "DynamicPartition",
        lambda x, parts: [tf.reduce_sum(each, 0) for each in tf.dynamic_partition(x, parts, 3)],
        *(_TABLE, indices(9, below=3)),
        dtypes=("float32", "int32"),
    ),
]
