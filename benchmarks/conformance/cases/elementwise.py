"""Ops in which each element of the result comes from one element of each input."""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf

from benchmarks.conformance.case import (
    EVERY_TYPE,
    EXACT,
    FLOATS,
    INEXACT,
    INTEGERS,
    REALS,
    STEPS,
    Case,
    case,
    data,
    each_of,
    positive,
    raw,
)

# Long enough for the vector code of a plain kernel, and odd, so that its scalar code runs too.
_SIZE = 203
ANY, POSITIVE, FRACTION = data(_SIZE), positive(_SIZE), data(_SIZE, within=(0.1, 0.9))
_TRUTH = data(_SIZE, dtype="bool")


def _with_constant(op: str, constant: float, is_first: bool, x: tf.Tensor) -> tf.Tensor:
    operands = [x, tf.constant(constant, x.dtype)]
    return raw(op)(*(operands[::-1] if is_first else operands))


def _constant_cases(
    op: str, *constants: float, is_first: bool = False, **options: Any
) -> list[Case]:
    """Both compilers simplify an op that has a constant operand."""
    return [
        case(
            f"{op}/{'of' if is_first else 'by'} {constant}",
            functools.partial(_with_constant, op, constant, is_first),
            POSITIVE,
            **{"dtypes": FLOATS, **options},
        )
        for constant in constants
    ]


def _bitcasts(x: tf.Tensor) -> list[tf.Tensor]:
    return [tf.bitcast(x, tf.uint8), tf.bitcast(tf.bitcast(x, tf.int8), x.dtype)]


CASES = [
    *each_of(
        """Abs Asinh Atan BesselI0 BesselI0e BesselI1 BesselI1e Cos Cosh Elu Erf Erfc Exp Expm1 Neg
        Selu Sigmoid Sin Sinh Softplus Softsign Square Tan Tanh""",
        ANY,
    ),
    *each_of("Acosh Digamma Inv Lgamma Log Log1p Reciprocal Rsqrt Sqrt", POSITIVE),
    *each_of("Acos Asin Atanh Erfinv Ndtri", FRACTION),
    *each_of("Ceil Floor IsFinite IsInf IsNan Relu Relu6 Rint Round", ANY, dtypes=REALS, **EXACT),
    *each_of("Sign", ANY, **STEPS),
    *each_of("Invert PopulationCount", ANY, dtypes=INTEGERS),
    *each_of("Angle ComplexAbs Conj Imag Real", ANY, dtypes=("complex64",)),
    *each_of("OnesLike ZerosLike", ANY, dtypes=EVERY_TYPE, **EXACT),
    *(
        case(f"LeakyRelu/{alpha}", raw("LeakyRelu", alpha=alpha), ANY, **STEPS)
        for alpha in (0.2, 0.0, 1.5, -0.5)
    ),
    *each_of("Add AddV2 Atan2 Mul MulNoNan SquaredDifference Sub", ANY, ANY),
    *each_of("Div DivNoNan RealDiv Xdivy Xlog1py Xlogy", ANY, POSITIVE),
    *each_of("Pow", POSITIVE, ANY),
    *each_of("FloorDiv FloorMod Mod TruncateDiv TruncateMod", ANY, POSITIVE, **EXACT),
    *each_of("Maximum Minimum NextAfter", ANY, ANY, **EXACT),
    *each_of("ApproximateEqual Greater GreaterEqual Less LessEqual", ANY, ANY),
    *each_of("Equal NotEqual", ANY, ANY, dtypes=EVERY_TYPE),
    *each_of("BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift", ANY, ANY, dtypes=INTEGERS),
    *each_of("LogicalAnd LogicalOr", ANY, ANY, dtypes=("bool",)),
    *each_of("LogicalNot", ANY, dtypes=("bool",)),
    *each_of("Complex", ANY, ANY, dtypes=("float32",), **EXACT),
    *each_of("Igamma Igammac", POSITIVE, POSITIVE),
    *each_of("IgammaGradA RandomGammaGrad", POSITIVE, POSITIVE, gradient=False),
    *each_of("Zeta", data(_SIZE, within=(1.5, 4)), POSITIVE, **STEPS),
    *each_of("Polygamma", positive(_SIZE, arrange=lambda n: n.round()), POSITIVE, **STEPS),
    *each_of("Betainc", POSITIVE, POSITIVE, FRACTION),
    *each_of(
        """EluGrad ReciprocalGrad RsqrtGrad SeluGrad SigmoidGrad SoftplusGrad SoftsignGrad SqrtGrad
        TanhGrad""",
        ANY,
        ANY,
        dtypes=INEXACT,
    ),
    *each_of("LeakyReluGrad Relu6Grad ReluGrad", ANY, ANY, dtypes=FLOATS, **STEPS),
    *each_of("Select SelectV2", _TRUTH, ANY, ANY, **EXACT),
    *each_of("ClipByValue", ANY, data(_SIZE, within=(0, 2)), data(_SIZE, within=(2, 4)), **EXACT),
    case(
        "ClipByValue/scalars",
        raw("ClipByValue"),
        *(ANY, data(within=(0, 2)), data(within=(2, 4))),
        **EXACT,
    ),
    case("AddN", lambda *terms: tf.add_n(terms), ANY, ANY, ANY),
    case("Bucketize", raw("Bucketize", boundaries=[-1, 0, 0.1, 1, 1, 2**31]), ANY),
    case("Bitcast", _bitcasts, ANY, dtypes=("float32", "float16", "int64"), **EXACT),
    case("CheckNumerics", raw("CheckNumerics", message=""), ANY, **EXACT),
    *(
        case(f"Cast/to {to}", raw("Cast", DstT=to), POSITIVE, dtypes=EVERY_TYPE, **EXACT)
        for to in (*EVERY_TYPE, "uint64")
    ),
    *(
        case(f"{op}/broadcast", raw(op), data(7, 29), positive(*shape), dtypes=FLOATS, **options)
        for op, shape, options in [
            ("RealDiv", (7, 1), {}),
            ("DivNoNan", (), {}),
            ("Pow", (), {}),
            ("FloorDiv", (), EXACT),
            ("Maximum", (), EXACT),
            ("Minimum", (29,), EXACT),
        ]
    ),
    *_constant_cases("Pow", 0, 1, 2, 3, -1, -2, 0.5, -0.5, 1.5),
    *_constant_cases("Pow", 0, 1, 2, is_first=True),
    *_constant_cases("Mul", 0),
    *_constant_cases("RealDiv", 0, 41),
    *_constant_cases("RealDiv", 0, 1, is_first=True),
    *_constant_cases("DivNoNan", 41),
    *(
        each
        for op in ("FloorDiv", "FloorMod", "TruncateDiv", "TruncateMod")
        for each in (
            *_constant_cases(op, 41, 0.1, **EXACT),
            *_constant_cases(op, 4, -7, dtypes=("int32", "int64", "int8")),
        )
    ),
    *(
        each
        for op in ("Maximum", "Minimum")
        for is_first in (False, True)
        for each in _constant_cases(op, 0, is_first=is_first, **EXACT)
    ),
    *_constant_cases("LeftShift", 3, 70, -1, dtypes=("int32", "int8")),
    *_constant_cases("RightShift", 3, 70, -1, dtypes=("int32", "int8")),
]
