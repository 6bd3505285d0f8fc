"""Several ops together: XLA fuses and simplifies them, and plain rounds after each one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from benchmarks.conformance.case import EXACT, STEPS, Case, Input, case, data, indices, positive

_ANY, _POSITIVE, _LABELS = data(9, 19), positive(9, 19), indices(9, below=19)
_KEPT = data(9, 1, dtype="bool")


def _composed(name: str, function: Callable[..., Any], *inputs: Input, **options: Any) -> Case:
    return case(f"/{name}", function, *inputs, **{"dtypes": ("float32",), **options})


def _masked(x: tf.Tensor, kept: tf.Tensor) -> tf.Tensor:
    return (x + (1 - tf.cast(kept, x.dtype)) * -1e9) / 0.07


def _through(dtype: tf.DType) -> Callable[[tf.Tensor], tf.Tensor]:
    return lambda x: tf.cast(tf.cast(x, dtype), x.dtype)


_SOFTMAXES = {
    "softmax": tf.nn.softmax,
    "log-softmax": tf.nn.log_softmax,
    "logsumexp": lambda x: tf.reduce_logsumexp(x, 1),
    "softmax by hand": lambda x: tf.exp(x - tf.reduce_max(x, 1, keepdims=True)),
    "cross-entropy": lambda x: tf.nn.softmax_cross_entropy_with_logits(tf.ones_like(x) / 19, x),
    "sparse cross-entropy": lambda x: tf.nn.sparse_softmax_cross_entropy_with_logits(
        tf.range(9), x
    ),
}
# What XLA's simplifier has a pattern for. Each is an identity on real numbers only.
_IDENTITIES = {
    "log(exp(x))": lambda x, y: tf.math.log(tf.exp(x)),
    "exp(log(x))": lambda x, y: tf.exp(tf.math.log(x)),
    "exp(x) * exp(y)": lambda x, y: tf.exp(x) * tf.exp(y),
    "exp(x) / exp(y)": lambda x, y: tf.exp(x) / tf.exp(y),
    "x / exp(y)": lambda x, y: x / tf.exp(y),
    "exp(x) ** y": lambda x, y: tf.exp(x) ** y,
    "log(x ** y)": lambda x, y: tf.math.log(x**y),
    "log(sqrt(x))": lambda x, y: tf.math.log(tf.sqrt(x)),
    "(x ** y) ** y": lambda x, y: (x**y) ** y,
    "x / y ** x": lambda x, y: x / y**x,
    "sqrt(x * x)": lambda x, y: tf.sqrt(x * x),
    "sqrt(x) * sqrt(x)": lambda x, y: tf.sqrt(x) * tf.sqrt(x),
    "sqrt(x) ** 2": lambda x, y: tf.square(tf.sqrt(x)),
    "rsqrt(x) ** 2": lambda x, y: tf.square(tf.math.rsqrt(x)),
    "x / sqrt(y)": lambda x, y: x / tf.sqrt(y),
    "x / y / y": lambda x, y: x / y / y,
    "x / (x / y)": lambda x, y: x / (x / y),
    "x / x": lambda x, y: x / x,
    "x - x": lambda x, y: x - x,
    "x == x": lambda x, y: [x == x, x != x, x >= x],
    "abs(x) >= 0": lambda x, y: [tf.abs(x) >= 0, tf.square(x) >= 0],
    "x + 1e8 - 1e8": lambda x, y: x + 1e8 - 1e8,
    "x * 1e30 * 1e-30": lambda x, y: x * 1e30 * 1e-30,
}

# Data with one decimal sits on these thresholds, so that a single rounding picks the side.
_THRESHOLDS = {
    "floor(x * 10 - 350)": lambda x: tf.floor(x * 10.0 + -350.0),
    "x * 0.01 + 1 != 0": lambda x: tf.not_equal((x - 100.0) * 0.01 + 1.0, 0.0),
    "int((x - 32) * 5 / 9)": lambda x: tf.cast((x - 32.0) * 5.0 / 9.0 * 18.0, tf.int32),
    "mean(x > 0) >= 1": lambda x: tf.reduce_mean(tf.cast(tf.tile(x > 0, [1, 41]), x.dtype), 1) >= 1,
    "floor(10 * pooled)": lambda x: tf.floor(
        tf.nn.avg_pool2d(x[None, :, :, None], 3, 1, "SAME") * 10.0
    ),
}


def _on_decimals(function: Callable[[tf.Tensor], tf.Tensor]) -> Callable[[tf.Tensor], tf.Tensor]:
    return lambda x: function(tf.round(x * 10.0) / 10.0)


CASES = [
    *(_composed(name, _on_decimals(f), _POSITIVE, **EXACT) for name, f in _THRESHOLDS.items()),
    *(
        _composed(f"masked {name}", lambda x, kept, f=function: f(_masked(x, kept)), _ANY, _KEPT)
        for name, function in _SOFTMAXES.items()
    ),
    *(_composed(name, function, _POSITIVE, _POSITIVE) for name, function in _IDENTITIES.items()),
    *(
        _composed(f"through {dtype.name}", _through(dtype), _ANY, **EXACT)
        for dtype in (tf.float16, tf.bfloat16, tf.int32)
    ),
    _composed("through float32", _through(tf.float32), _ANY, dtypes=("float64", "int32"), **EXACT),
    _composed("abs(x * x)", lambda x: tf.abs(x * x), _ANY, dtypes=("int8", "int32")),
    _composed("x * x < 0", lambda x: x * x < 0, _ANY, dtypes=("int8", "int32")),
    _composed("x / max(x)", lambda x: x / tf.reduce_max(x, 1, True), _POSITIVE, **EXACT),
    _composed("min(relu(x), 1)", lambda x: tf.minimum(tf.nn.relu(x), 1), _ANY, **EXACT),
    _composed("floor(x / 41)", lambda x: tf.floor(x / 41.0), _ANY, **EXACT),
    _composed("floor(x / y)", lambda x, y: tf.floor(x / y), _ANY, positive(), **EXACT),
    _composed("x * x - y * y", lambda x, y: x * x - y * y, _ANY, _ANY, **STEPS),
    _composed("mask * x", lambda x, kept: tf.cast(kept, x.dtype) * x, _ANY, _KEPT, **EXACT),
    _composed("(x > 0) * y", lambda x, y: tf.cast(x > 0, y.dtype) * y, _ANY, _ANY, **EXACT),
    _composed("one_hot * x", lambda x, labels: tf.one_hot(labels, 19) * x, _ANY, _LABELS, **EXACT),
    _composed("guarded root", lambda x: tf.where(x > 0, tf.sqrt(x), 0), _ANY),
    _composed("guarded quotient", lambda x, y: tf.where(y != 0, x / y, 0), _ANY, _ANY),
    _composed("x / (sum + 1e-20)", lambda x: x / (tf.reduce_sum(x) + 1e-20), _POSITIVE),
    _composed("clip_by_value", lambda x: tf.clip_by_value(x, -1, 1), _ANY, **EXACT),
    _composed("clip_by_norm", lambda x: tf.clip_by_norm(x, 1.0, 1), _ANY),
    _composed("l2_normalize", lambda x: tf.math.l2_normalize(x, 1), _ANY),
    _composed("norm", lambda x: tf.norm(x, axis=1), _ANY),
    _composed("moments", lambda x: tf.nn.moments(x, 1), _ANY),
    _composed("gelu", tf.nn.gelu, _ANY),
    _composed("silu", tf.nn.silu, _ANY),
    _composed("log_sigmoid", tf.math.log_sigmoid, _ANY),
    _composed("log(sigmoid(x))", lambda x: tf.math.log(tf.sigmoid(x)), _ANY),
    _composed("sigmoid cross-entropy", tf.nn.sigmoid_cross_entropy_with_logits, _ANY, _ANY),
    _composed(
        "sort", lambda x: [tf.sort(x), tf.argsort(x)], _ANY, dtypes=("float32", "int32"), **EXACT
    ),
    _composed("saturate_cast", lambda x: tf.saturate_cast(x, tf.int32), _ANY),
    _composed("to bytes", lambda x: tf.image.convert_image_dtype(x, tf.uint8, True), _ANY),
]
