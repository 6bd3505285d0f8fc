"""Products, factorizations and Fourier transforms."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from benchmarks.conformance.case import FLOATS, INEXACT, case, data, each_of, raw


def _positive_definite(x: np.ndarray) -> np.ndarray:
    return x @ np.swapaxes(x.conj(), -1, -2) + 4 * np.eye(x.shape[-1])


_MATRICES, _SIDES = data(2, 4, 4, arrange=_positive_definite), data(2, 4, 3)
_SIGNAL, _DIAGONAL = data(2, 4, 6, 8), data(2, 1, 4)
_ONLY_FLOAT32 = {"dtypes": ("float32",), "gradient": False}

CASES = [
    case("MatMul", raw("MatMul", transpose_b=True), data(5, 19), data(7, 19)),
    case(
        "MatMul/large", raw("MatMul"), data(64, 300), data(300, 64), dtypes=FLOATS, gradient=False
    ),
    case("MatMul/by a vector", raw("MatMul"), data(5, 19), data(19, 1), dtypes=FLOATS),
    case("BatchMatMul", raw("BatchMatMul", adj_x=True), data(2, 9, 5), data(2, 9, 7)),
    case("BatchMatMulV2", raw("BatchMatMulV2"), data(2, 5, 9), data(1, 9, 7)),
    case(
        "BatchMatMulV3",
        lambda x, y: raw("BatchMatMulV3", Tout=tf.int32 if x.dtype.size == 1 else x.dtype)(x, y),
        *(data(2, 5, 9), data(2, 9, 7)),
    ),
    case("SparseMatMul", raw("SparseMatMul", a_is_sparse=True), data(5, 9), data(9, 7)),
    *(
        case(f"Einsum/{equation}", lambda *xs, e=equation: raw("Einsum")(xs, e), *inputs)
        for equation, inputs in [
            ("bij,bkj->bik", (data(2, 5, 9), data(2, 7, 9))),
            ("ij,k->ik", (data(5, 9), data(7))),
            ("ii->i", (data(5, 5),)),
        ]
    ),
    *each_of("Cross", data(9, 3), data(9, 3)),
    *each_of("Cholesky LogMatrixDeterminant MatrixDeterminant", _MATRICES, dtypes=INEXACT),
    *each_of("MatrixTriangularSolve", _MATRICES, _SIDES, dtypes=INEXACT),
    *each_of("TridiagonalMatMul", _DIAGONAL, _DIAGONAL, _DIAGONAL, _SIDES, dtypes=INEXACT),
    *each_of("MatrixInverse Qr SelfAdjointEigV2 Svd", _MATRICES, **_ONLY_FLOAT32),
    *each_of("MatrixSolve", _MATRICES, _SIDES, **_ONLY_FLOAT32),
    *each_of("TridiagonalSolve", data(2, 3, 4), _SIDES, **_ONLY_FLOAT32),
    *each_of("FFT FFT2D FFT3D IFFT IFFT2D IFFT3D", _SIGNAL, dtypes=("complex64",)),
    *(
        case(f"{op}{suffix}/{length}", raw(op + suffix, fft_length=lengths), x, dtypes=(dtype,))
        for length in (8, 7)
        for op, dtype, x in [
            ("RFFT", "float32", data(2, 4, 6, length)),
            ("IRFFT", "complex64", data(2, 4, 6, length // 2 + 1)),
        ]
        for suffix, lengths in [("", [length]), ("2D", [6, length]), ("3D", [4, 6, length])]
    ),
]
