"""The values that the sweep feeds: a mild batch, and then hard values mixed into it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from benchmarks.conformance.case import Input

MILD = "mild"
# The shares of an input that hard values replace. The first stands for a single element.
_SHARES = (0.0, 0.3, 1.0)


class Batch(NamedTuple):
    # Which hard values it has.
    kind: str
    arrays: list[np.ndarray]


class Limits(NamedTuple):
    epsilon: float
    smallest_normal: float
    largest: float


@functools.cache
def limits_of(dtype: tf.DType) -> Limits:
    if dtype == tf.bfloat16:
        return Limits(2.0**-7, 2.0**-126, float(dtype.max))
    info = np.finfo(dtype.as_numpy_dtype)
    return Limits(float(info.eps), float(info.tiny), float(info.max))


def is_inexact(dtype: tf.DType) -> bool:
    return dtype.is_floating or dtype.is_complex


def batches(inputs: Sequence[Input], incoming: int) -> Iterator[Batch]:
    """The last `incoming` inputs are gradients. Each hard value also meets zeros in those."""
    rng = np.random.default_rng(0)
    mild = [_mild(each, rng) for each in inputs]
    yield Batch(MILD, mild)
    hard = [_hard_values(array, each, rng) for array, each in zip(mild, inputs, strict=True)]
    own = len(inputs) - incoming
    zeros = [np.zeros_like(array) for array in mild[own:]]
    for kind in dict.fromkeys(kind for each in hard for kind in each):
        places = tuple(
            place
            for place, spec in enumerate(inputs)
            if kind in hard[place] and (spec.kinds is None or kind in spec.kinds)
        )
        together = tuple(place for place in places if place < own)
        for chosen in dict.fromkeys([*((place,) for place in places), together, places]):
            for share in _SHARES if chosen else ():
                arrays = [
                    _mixed(array, hard[place][kind], share, rng) if place in chosen else array
                    for place, array in enumerate(mild)
                ]
                yield Batch(kind, arrays)
                if incoming and chosen == together:
                    yield Batch(kind, arrays[:own] + zeros)


def _mild(spec: Input, rng: np.random.Generator) -> np.ndarray:
    dtype = tf.as_dtype(spec.dtype)
    if dtype.is_bool:
        values = rng.random(spec.shape) < 0.5
    elif dtype.is_integer:
        values = rng.integers(*(spec.within or (1, 10)), spec.shape)
    else:
        values = rng.uniform(*(spec.within or (-2, 2)), spec.shape)
        if dtype.is_complex:
            values = values + 1j * rng.uniform(-1, 1, spec.shape)
    return np.asarray(spec.arrange(values) if spec.arrange else values).astype(dtype.as_numpy_dtype)


def _hard_values(mild: np.ndarray, spec: Input, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """For each kind, the values from which to draw."""
    dtype = tf.as_dtype(spec.dtype)
    if dtype.is_bool:
        return {"zeros": np.array([False]), "ones": np.array([True])}
    pools = {"zeros": [0], "ties": mild.ravel()[:2]}
    if dtype.is_integer:
        pools |= _hard_integers(dtype, int((spec.within or (1, 10))[1]))
        return {kind: np.array(pool, mild.dtype) for kind, pool in pools.items()}
    pools |= _hard_floats(limits_of(dtype), rng)
    if dtype.is_complex:
        pools["imaginary"] = 1j * np.arange(-3, 4)
    with np.errstate(over="ignore"):
        return {kind: np.asarray(pool).astype(mild.dtype) for kind, pool in pools.items()}


def _hard_integers(dtype: tf.DType, end: int) -> dict[str, Sequence[int]]:
    least, most = int(dtype.min), int(dtype.max)
    pools = {
        "ones": [1],
        "just out of range": [min(end, most)],
        "whole numbers": range(1, 70),
        "large offset": [most // 2 + step for step in range(9)],
        "upper limit": [most, most - 1],
        "limits": [least, least + 1, most, 1, *[-1] * (least < 0)],
    }
    if dtype.size == 8:
        pools["beyond 32 bits"] = [2**32, 2**32 + 1, 2**53 + 1]
    return pools | ({"negative": range(-9, 0), "minus one": [-1]} if least < 0 else {})


def _hard_floats(limits: Limits, rng: np.random.Generator) -> dict[str, Sequence[float]]:
    spread, signs = rng.uniform(0.5, 2, 64), np.resize([1, -1], 64)
    return {
        "minus zero": [0.0, -0.0],
        "ones": [1, -1],
        "whole numbers": np.arange(-6, 7),
        "multiples": np.outer([3, 7, 41, 49], np.arange(1, 5)).ravel(),
        "halves": np.arange(-6, 7) + 0.5,
        "tenths": np.arange(-10, 31) / 10,
        "negative": -spread,
        "large offset": spread + 0.01 / limits.epsilon,
        "large": signs * np.geomspace(5, 1000, 64),
        "masks": [-min(1e9, limits.largest / 2)],
        "integer limits": [
            sign * min(2.0**bits, limits.largest) for bits in (7, 8, 31, 32, 63) for sign in (1, -1)
        ],
        "small": signs * spread * limits.epsilon,
        # Their squares underflow, or overflow.
        "tiny": signs * spread * limits.smallest_normal**0.6,
        "huge": signs * spread * limits.largest**0.6,
        "denormal": signs * spread * limits.smallest_normal / 8,
        "largest": [limits.largest, -limits.largest],
        "NaN": [np.nan],
        "infinity": [np.inf],
        "minus infinity": [-np.inf],
        "special values": [0.0, -0.0, 1, -1, 2, 0.5, -0.5, np.inf, -np.inf, np.nan],
    }


def _mixed(
    mild: np.ndarray, pool: np.ndarray, share: float, rng: np.random.Generator
) -> np.ndarray:
    is_hard = np.asarray(rng.random(mild.shape) < share)
    is_hard.flat[rng.integers(mild.size)] = True
    return np.where(is_hard, pool[rng.integers(len(pool), size=mild.shape)], mild)
