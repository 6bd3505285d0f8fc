"""The differences that the guard leaves, each with its reason.

An entry covers only the elements that pass its test, so it cannot hide another fault of its op.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from benchmarks.conformance.batches import limits_of
from benchmarks.conformance.case import Match
from benchmarks.conformance.comparison import TOLERANCES, Difference, is_within, widen

Test = Callable[[Difference], np.ndarray | bool]
# How many roundings of its largest term a sum may be off by.
_ROUNDINGS = 16
_EXTREME = ("integer limits", "masks", "tiny", "huge", "largest")
# The range of float16 ends so early that these reach it too.
_EXTREME_IN_FLOAT16 = ("large", "large offset", "multiples", "small")


class Explanation(NamedTuple):
    name: str
    reason: str
    covers: Test
    # Names of ops or of cases, separated by commas. Without any, it holds for all.
    subjects: str = ""

    def is_for(self, difference: Difference) -> bool:
        subjects = {each.strip() for each in self.subjects.split(",")}
        case = difference.probe.case
        return not self.subjects or bool(subjects & {case.name, *case.ops[:1]})


def _has_floats(d: Difference) -> bool:
    return d.plain.dtype.kind in "fc"


def _is_rounded(d: Difference) -> bool:
    return _has_floats(d) and (d.probe.is_gradient or d.probe.case.match is not Match.EXACT)


def _is_denormal(d: Difference) -> np.ndarray | bool:
    if d.batch.kind == "denormal":
        return True
    return _has_floats(d) and np.abs(d.plain - d.xla) <= limits_of(d.precision).smallest_normal


def _is_as_accurate(d: Difference) -> np.ndarray | bool:
    truth = d.wider() if _is_rounded(d) else None
    if truth is None:
        return False
    is_finite = np.isfinite(truth) & np.isfinite(d.plain)
    is_as_close = is_finite & (np.abs(d.xla - truth) <= 2 * np.abs(d.plain - truth))
    if d.precision.size > 2:
        return is_as_close
    # A 16-bit result may also be right where plain's has overflowed on the way.
    truth = widen(truth.astype(d.precision.as_numpy_dtype)) if truth.dtype.kind == "f" else truth
    return is_as_close | is_within(d.xla, truth, TOLERANCES[d.precision.name] * np.abs(truth))


def _is_complex_and_not_finite(d: Difference) -> np.ndarray | bool:
    return d.plain.dtype.kind == "c" and ~np.isfinite(d.plain) & ~np.isfinite(d.xla)


def _leaves_the_range(d: Difference) -> np.ndarray | bool:
    kinds = _EXTREME + _EXTREME_IN_FLOAT16 * (d.precision.name == "float16")
    if not _is_rounded(d) or d.batch.kind not in kinds:
        return False
    # Next to the largest number, the order of a sum also decides which terms are absorbed.
    is_lost = [~np.isfinite(each) | (each == 0) for each in (d.plain, d.xla)]
    return d.batch.kind == "largest" or is_lost[0] | is_lost[1]


def _largest(arrays: list[np.ndarray]) -> float:
    sizes = [np.abs(widen(each)) for each in arrays]
    return max((np.max(each, where=np.isfinite(each), initial=0) for each in sizes), default=0)


def _is_within_roundings_of(d: Difference, size: np.ndarray | float) -> np.ndarray:
    return np.abs(d.plain - d.xla) <= _ROUNDINGS * limits_of(d.precision).epsilon * size


def _cancels_near_one(d: Difference) -> np.ndarray:
    factor = _largest(d.batch.arrays[len(d.probe.case.inputs) :])
    return _is_within_roundings_of(d, max(factor, 1))


def _cancels_among_inputs(d: Difference) -> np.ndarray:
    return _is_within_roundings_of(d, _largest([*d.batch.arrays, d.plain]))


def _cancels_among_products(d: Difference) -> np.ndarray | bool:
    """For sums of products, which the kernels add up in float32 even for 16-bit types."""
    sizes = d.of_magnitudes() if d.plain.dtype.kind == "f" else None
    if sizes is None:
        return False
    rounding = limits_of(tf.float32).epsilon * sizes
    return np.isfinite(rounding) & (np.abs(d.plain - d.xla) <= rounding)


def _cancels_in_a_gradient(d: Difference) -> np.ndarray | bool:
    incoming = d.batch.arrays[len(d.probe.case.inputs) :]
    return d.probe.is_gradient and _is_within_roundings_of(d, _largest([d.plain, *incoming]))


def _cancels_in_a_quotient(d: Difference) -> np.ndarray | bool:
    if not d.probe.is_gradient:
        return False
    x, incoming = np.abs(widen(d.batch.arrays[0])), np.abs(widen(d.batch.arrays[-1]))
    return _is_within_roundings_of(
        d, incoming.sum(-1, keepdims=True, where=np.isfinite(incoming)) / x
    )


def _spreads_further(d: Difference) -> np.ndarray | bool:
    is_given = any(not np.isfinite(widen(each)).all() for each in d.batch.arrays)
    return is_given and ~np.isfinite(d.xla)


def _has_no_variance(d: Difference) -> bool:
    x = widen(d.batch.arrays[0])
    is_large = np.abs(x).max() * limits_of(d.precision).epsilon > 1
    return np.ptp(x) == 0 and (d.probe.is_gradient or is_large)


def _is_at_an_end_of_the_range(d: Difference) -> np.ndarray | bool:
    if not _has_floats(d):
        return False
    is_tiny = np.abs(d.plain - d.xla) < limits_of(d.precision).smallest_normal ** 0.75
    return is_tiny | ~np.isfinite(d.plain) | ~np.isfinite(d.xla)


def _is_grapplers(d: Difference) -> np.ndarray:
    kernels = d.unoptimized()
    return is_within(d.xla, kernels, TOLERANCES[d.precision.name] * np.abs(kernels))


EXPLANATIONS = [
    Explanation("denormal", "Kernels differ in where they flush denormals to zero", _is_denormal),
    Explanation(
        "complex infinity",
        "Both results are not finite, and differ in which part is NaN",
        _is_complex_and_not_finite,
    ),
    Explanation(
        "overflow in a gradient",
        "At the ends of a type's range, the order of its factors decides what overflows",
        lambda d: d.probe.is_gradient and _leaves_the_range(d),
    ),
    Explanation(
        "overflow in a sum",
        "At the ends of a type's range, the order of the terms decides what overflows",
        _leaves_the_range,
        """Sum, Mean, Prod, Cumsum, Cumprod, EuclideanNorm, L2Loss, MatMul, BatchMatMul,
        BatchMatMulV2, BatchMatMulV3, SparseMatMul, Einsum, Cross, TridiagonalMatMul, Conv, Conv2D,
        Conv3D, DepthwiseConv2dNative, AvgPool, AvgPool3D, FusedBatchNorm, FusedBatchNormV2,
        FusedBatchNormV3, LRN, SoftmaxCrossEntropyWithLogits, MaxPoolGradGrad, MaxPoolGradGradV2,
        MaxPool3DGradGrad, MatrixTriangularSolve, ResourceApplyKerasMomentum, AdjustHue,
        AdjustContrastv2, ResizeBilinear, masked softmax, moments,
        x / max(x), x / (sum + 1e-20)""",
    ),
    Explanation(
        "overflow in a product",
        "At the ends of a type's range, the order of the factors decides what overflows",
        _leaves_the_range,
        """RsqrtGrad, SigmoidGrad, SqrtGrad, QuantizeAndDequantizeV2, QuantizeAndDequantizeV3,
        QuantizeAndDequantizeV4""",
    ),
    Explanation(
        "long product",
        "A product of many factors reaches the end of the type's range from ordinary inputs",
        _is_at_an_end_of_the_range,
        "Cumprod",
    ),
    Explanation(
        "large power",
        "A power is next to the largest number, so the order of its slope's factors matters",
        lambda d: (
            d.probe.is_gradient
            and d.batch.kind in ("large", "multiples")
            and _is_at_an_end_of_the_range(d)
        ),
        "Pow",
    ),
    Explanation(
        "overflow in float16",
        "An intermediate of the gradient overflows in plain, and XLA keeps it wider",
        lambda d: d.probe.is_gradient and d.precision.name == "float16" and ~np.isfinite(d.plain),
        "RGBToHSV",
    ),
    Explanation(
        "cancellation in a quotient",
        "The slopes of the numerator and the denominator cancel, and leave their rounding error",
        _cancels_in_a_quotient,
        "x / x, x / max(x), x / (sum + 1e-20)",
    ),
    Explanation(
        "cancellation near 1",
        "A term near 1 is subtracted, and leaves its rounding error",
        _cancels_near_one,
        """Elu, Selu, Erfinv, Lgamma, Sigmoid, Tanh, Softmax, SoftmaxCrossEntropyWithLogits,
        SparseSoftmaxCrossEntropyWithLogits, log(sigmoid(x)), masked softmax,
        masked softmax by hand, masked cross-entropy""",
    ),
    Explanation(
        "cancellation of inputs",
        "The result is far smaller than the inputs, and within their rounding error",
        _cancels_among_inputs,
        """ResizeBilinear, AdjustHue, AdjustSaturation, MaxPoolGradGrad, MaxPoolGradGradV2,
        MaxPool3DGradGrad, BatchMatMulV2""",
    ),
    Explanation(
        "cancellation of products",
        "Large terms cancel, and the difference is within one rounding of their sizes' sum",
        _cancels_among_products,
        "MatMul, BatchMatMul, BatchMatMulV2, BatchMatMulV3",
    ),
    Explanation(
        "cancellation in a gradient",
        "The element is within the rounding error of the gradient's largest one",
        _cancels_in_a_gradient,
        "FusedBatchNorm, FusedBatchNormV2, FusedBatchNormV3, LRN, BesselI0e, BesselI1e",
    ),
    Explanation(
        "cancellation, then a division",
        "The slopes of a maximum cancel, and a temperature of 0.07 divides their rounding error",
        lambda d: (
            d.probe.is_gradient and _is_within_roundings_of(d, _largest(d.batch.arrays) / 0.07)
        ),
        "masked softmax by hand",
    ),
    Explanation(
        "large exponent",
        "The gradient takes a large number that has been rounded as an exponent, in both results",
        lambda d: d.probe.is_gradient and d.batch.kind in _EXTREME and np.isfinite(d.xla),
        "Acosh, Asinh, CumulativeLogsumexp",
    ),
    Explanation(
        "no variance",
        "All inputs are equal, so that only the rounding error of their mean is normalized",
        _has_no_variance,
        "FusedBatchNorm, FusedBatchNormV2, FusedBatchNormV3",
    ),
    Explanation(
        "two large offsets",
        "A large incoming gradient multiplies the rounding error of a large mean, in both results",
        lambda d: (
            d.batch.kind == "large offset"
            and d.probe.is_gradient
            and min(_largest([d.batch.arrays[place]]) for place in (0, len(d.probe.case.inputs)))
            > 9
        ),
        "FusedBatchNorm, FusedBatchNormV2, FusedBatchNormV3",
    ),
    Explanation(
        "spread of NaN",
        "An input holds NaN or infinity, and XLA's result has them in more places than plain's. "
        "In a step, the finite check then takes plain's",
        _spreads_further,
        """Conv2D, Conv3D, DepthwiseConv2dNative, RFFT2D, Softmax, SparseMatMul, masked softmax,
        moments""",
    ),
    Explanation(
        "Grappler",
        "The guard agrees with the plain kernels, and TensorFlow's own graph rewrites do not",
        _is_grapplers,
        "OnesLike, Pow/by 0, Pow/of 0, Pow/of 1, MaxPool3D/wide, x + 1e8 - 1e8, x * 1e30 * 1e-30",
    ),
    Explanation(
        "plain's rounding",
        "XLA is about as close as plain, or closer, to plain's result in a wider type",
        _is_as_accurate,
    ),
]


def explain(difference: Difference) -> tuple[set[str], np.ndarray]:
    """The names of the entries that it needs, and the elements that none of them covers."""
    names, rest = set(), difference.where
    for entry in EXPLANATIONS:
        if rest.any() and entry.is_for(difference):
            covered = rest & entry.covers(difference)
            if covered.any():
                names.add(entry.name)
                rest = rest & ~covered
    return names, rest
