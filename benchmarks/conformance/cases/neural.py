"""Convolutions, pooling, normalization, softmax and its losses."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from benchmarks.conformance.case import (
    EXACT,
    FLOATS,
    REALS,
    STEPS,
    case,
    data,
    each_of,
    indices,
    positive,
    raw,
)

_IMAGES, _VOLUMES, _LOGITS = data(2, 6, 7, 3), data(2, 4, 5, 4, 2), data(9, 19)
_PER_CHANNEL, _VARIANCE = data(3, dtype="float32"), positive(3, dtype="float32")


def _window(size: int, stride: int, padding: str, rank: int = 2) -> dict[str, Any]:
    return {"ksize": [1, *[size] * rank, 1], **_steps(stride, padding, rank)}


def _steps(stride: int, padding: str, rank: int = 2) -> dict[str, Any]:
    return {"strides": [1, *[stride] * rank, 1], "padding": padding}


def _gradient_of(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    def gradient(x: tf.Tensor, incoming: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return tape.gradient(y, x, incoming)

    return gradient


def _batch_norm(op: str, **attrs: Any) -> Callable[..., Any]:
    """The other results are scratch space, which each kernel uses in its own way."""
    return lambda *inputs: raw(op, **attrs)(*inputs)[: 3 if attrs["is_training"] else 1]


_WINDOWS = [(2, 2, "VALID"), (3, 2, "SAME"), (4, 1, "SAME"), (4, 4, "SAME")]
CASES = [
    *each_of("Softmax LogSoftmax", _LOGITS),
    *(
        case(f"{op}/long", raw(op), data(2, 5000), gradient=False)
        for op in ("Softmax", "LogSoftmax")
    ),
    *each_of("SoftmaxCrossEntropyWithLogits", _LOGITS, data(9, 19, within=(0, 0.1))),
    *(
        case(
            f"SparseSoftmaxCrossEntropyWithLogits/{dtype} labels",
            raw("SparseSoftmaxCrossEntropyWithLogits"),
            *(_LOGITS, indices(9, below=19, dtype=dtype)),
        )
        for dtype in ("int32", "int64")
    ),
    case("BiasAdd BiasAddGrad", raw("BiasAdd"), _IMAGES, data(3)),
    *each_of("BiasAddV1", _IMAGES, data(3), dtypes=FLOATS),
    *(
        case(
            f"{ops}/{size}x{size} by {stride} {padding}",
            function,
            x,
            kernel,
            dtypes=(*FLOATS, "int32"),
        )
        for size, stride, padding in [
            (1, 1, "VALID"),
            (2, 2, "VALID"),
            (3, 1, "SAME"),
            (3, 2, "SAME"),
        ]
        for ops, x, kernel in [
            ("Conv2D Conv2DBackpropFilter Conv2DBackpropInput", _IMAGES, data(size, size, 3, 4)),
            (
                "DepthwiseConv2dNative DepthwiseConv2dNativeBackpropFilter "
                "DepthwiseConv2dNativeBackpropInput",
                *(_IMAGES, data(size, size, 3, 2 if size == 2 else 1)),
            ),
            (
                "Conv3D Conv3DBackpropFilterV2 Conv3DBackpropInputV2",
                *(_VOLUMES, data(size, size, size, 2, 3)),
            ),
        ]
        for function in [raw(ops.split()[0], **_steps(stride, padding, len(x.shape) - 2))]
    ),
    case(
        "Conv2D/dilated",
        raw("Conv2D", dilations=[1, 2, 2, 1], **_steps(1, "SAME")),
        *(_IMAGES, data(2, 2, 3, 4)),
        dtypes=("float32",),
        gradient=False,
    ),
    case(
        "Conv2D/grouped",
        raw("Conv2D", **_steps(1, "VALID")),
        *(data(2, 6, 7, 4), data(2, 2, 2, 6)),
        dtypes=("float32", "float64"),
        gradient=False,
    ),
    case("Conv", raw("Conv", **_steps(1, "SAME")), _IMAGES, data(3, 3, 3, 4), gradient=False),
    *(
        case(
            f"{ops}/{size} by {stride} {padding}",
            raw(ops.split()[0], **_window(size, stride, padding, len(x.shape) - 2)),
            x,
            dtypes=REALS,
            **(EXACT if "Max" in ops else {}),
        )
        for ops, x in [
            ("MaxPool MaxPoolGrad", _IMAGES),
            ("MaxPoolV2 MaxPoolGradV2", _IMAGES),
            ("MaxPool3D MaxPool3DGrad", _VOLUMES),
            ("AvgPool AvgPoolGrad", _IMAGES),
            ("AvgPool3D AvgPool3DGrad", _VOLUMES),
        ]
        for size, stride, padding in _WINDOWS
    ),
    case(
        "MaxPool3D/wide",
        raw("MaxPool3D", **_window(5, 3, "SAME", 3)),
        data(1, 6, 6, 6, 2),
        dtypes=("float32",),
        **EXACT,
    ),
    *(
        case(
            f"{second}/{size} by 2",
            _gradient_of(raw(op, **_window(size, 2, "SAME", len(x.shape) - 2))),
            *(x, pooled),
            dtypes=FLOATS,
            **STEPS,
        )
        for op, second, x, pooled in [
            ("MaxPool", "MaxPoolGradGrad", _IMAGES, data(2, 3, 4, 3)),
            ("MaxPoolV2", "MaxPoolGradGradV2", _IMAGES, data(2, 3, 4, 3)),
            ("MaxPool3D", "MaxPool3DGradGrad", _VOLUMES, data(2, 2, 3, 2, 2)),
        ]
        for size in (2, 3)
    ),
    *(
        case(
            f"FusedBatchNorm{version} FusedBatchNormGrad{version}/{name}",
            _batch_norm(f"FusedBatchNorm{version}", **attrs),
            *(x, _PER_CHANNEL, _PER_CHANNEL, _PER_CHANNEL, _VARIANCE),
            dtypes=("float32", "float16", "bfloat16") if version else ("float32",),
        )
        for version in ("", "V2", "V3")
        for name, x, attrs in [
            ("training", _IMAGES, {"is_training": True}),
            ("inference", _IMAGES, {"is_training": False}),
            (
                "averaging, channels first",
                data(2, 3, 5, 4),
                {"is_training": True, "exponential_avg_factor": 0.1, "data_format": "NCHW"},
            ),
        ]
    ),
    *(
        case(f"LRN LRNGrad/{beta}", raw("LRN", depth_radius=2, beta=beta), data(2, 3, 3, 9))
        for beta in (0.5, 0.75)
    ),
]
