"""Ops that sum, rank or search along an axis."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from benchmarks.conformance.case import (
    EXACT,
    FLOATS,
    INEXACT,
    REALS,
    case,
    data,
    each_of,
    indices,
    positive,
    raw,
)

_TABLE = data(9, 19)
# XLA splits a long reduction into stages, or hands it to a library.
_LONG = positive(3, 5000)
_SORTED = data(3, 17, arrange=np.sort)
_IDS = indices(9, below=4)

CASES = [
    *(
        case(f"{op}/{name}", raw(op, axis=axis), _TABLE, **options)
        for op, options in [
            ("Sum", {}),
            ("Mean", {}),
            ("Prod", {}),
            ("EuclideanNorm", {"dtypes": (*INEXACT, "int32")}),
            ("Max", EXACT),
            ("Min", EXACT),
            ("All", {"dtypes": ("bool",)}),
            ("Any", {"dtypes": ("bool",)}),
        ]
        for name, axis in [("rows", 1), ("columns", 0)]
    ),
    *(
        case(f"{op}/long", raw(op, axis=1), _LONG, dtypes=REALS, gradient=False, **options)
        for op, options in [("Sum", {}), ("Mean", {}), ("Max", EXACT), ("Min", EXACT)]
    ),
    *(
        case(f"{op}/of nothing", lambda x, op=op: raw(op, axis=1)(x[:, :0]), _TABLE, gradient=False)
        for op in ("Sum", "Prod", "Max", "Min")
    ),
    case("Mean/of nothing", lambda x: tf.reduce_mean(x[:, :0], 1), _TABLE, dtypes=FLOATS),
    *each_of("L2Loss", _TABLE),
    *(
        case(f"{op}/{name}", raw(op, axis=1, **attrs), _TABLE)
        for op in ("Cumsum", "Cumprod", "CumulativeLogsumexp")
        for name, attrs in [("forward", {}), ("back", {"exclusive": True, "reverse": True})]
    ),
    *(
        case(f"{op}/axis {axis}", raw(op, dimension=axis), _TABLE, dtypes=(*REALS, "bool"))
        for op in ("ArgMax", "ArgMin")
        for axis in (0, 1)
    ),
    *(case(f"TopKV2/{k}", raw("TopKV2", k=k), _TABLE, **EXACT) for k in (1, 5, 19)),
    case("TopKV2/unsorted", raw("TopKV2", k=5, sorted=False), _TABLE, dtypes=FLOATS, **EXACT),
    *(
        case(
            f"InTopKV2/{k}", raw("InTopKV2", k=k), _TABLE, indices(9, below=19), dtypes=("float32",)
        )
        for k in (1, 7)
    ),
    case("ApproxTopK", raw("ApproxTopK", k=3), _TABLE, dtypes=("float32",), gradient=False),
    *each_of("LowerBound UpperBound", _SORTED, data(3, 11)),
    *(
        case(f"UnsortedSegment{kind}", raw(f"UnsortedSegment{kind}", num_segments=5), *rest, **how)
        for kind, how in [("Sum", {}), ("Prod", {}), ("Max", EXACT), ("Min", EXACT)]
        for rest in [(_TABLE, _IDS)]
    ),
    *(
        case(
            f"Segment{kind}V2",
            raw(f"Segment{kind}V2", num_segments=4),
            *(_TABLE, indices(9, below=4, arrange=np.sort)),
            dtypes=("float32",),
            gradient=False,
        )
        for kind in ("Sum", "Prod", "Max", "Min")
    ),
    *(
        case(
            op,
            lambda values, weights, op=op: raw(op)(values, 6, weights),
            *(indices(23, below=6), data(23)),
            gradient=False,
        )
        for op in ("Bincount", "DenseBincount")
    ),
]
