"""Compares two results element by element, so that a large one cannot hide a small one."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from benchmarks.conformance.batches import Batch, is_inexact, limits_of
from benchmarks.conformance.case import Match, Probe
from benchmarks.conformance.forms import PlainForm

# The shares that the guard promises for the norm of a tensor.
TOLERANCES = {"float64": 1e-8, "float32": 2e-4, "float16": 1e-2, "bfloat16": 5e-2}
_NUDGES = 12
# Rounding errors add up inside an op, so it may move this many times as far as one nudge does.
_NUDGES_ALLOWED = 4


@dataclasses.dataclass(frozen=True)
class Difference:
    """One result of one batch, in which some elements differ."""

    probe: Probe
    batch: Batch
    plain: np.ndarray
    xla: np.ndarray
    # Which elements differ.
    where: np.ndarray
    # Of the least precise type among the inputs and this result.
    precision: tf.DType
    # Plain's result for the same values in a wider type, if there is one.
    wider: Callable[[], np.ndarray | None]
    # The same for the inputs' absolute values. For a matrix product, that is the size of its terms.
    of_magnitudes: Callable[[], np.ndarray | None]
    # The result of the plain kernels, one by one, without Grappler.
    unoptimized: Callable[[], np.ndarray]


class Comparison:
    def __init__(self, probe: Probe, plain: PlainForm) -> None:
        self._probe, self._plain = probe, plain

    def differences(
        self, batch: Batch, expected: list[np.ndarray], actual: list[np.ndarray]
    ) -> Iterator[Difference]:
        movement = functools.cache(functools.partial(self._movement, batch, expected))
        wider = functools.cache(lambda: self._in_a_wider_type(batch))
        is_exact = self._probe.case.match is Match.EXACT and not self._probe.is_gradient
        for place, (plain, xla) in enumerate(zip(expected, actual, strict=True)):
            precision = _least_precise([plain, *batch.arrays])
            if is_inexact(tf.as_dtype(plain.dtype)):
                plain, xla = widen(plain), widen(xla)
                allowed = 0 if is_exact else TOLERANCES[precision.name] * np.abs(plain)
                where = np.asarray(~is_within(xla, plain, allowed))
                for nudge in range(0 if is_exact else _NUDGES):
                    if where.any() and (moved := movement(nudge)):
                        where &= ~is_within(xla, plain, allowed + _NUDGES_ALLOWED * moved[place])
            else:
                where = np.asarray(plain != xla)
            if where.any():
                truth = functools.partial(lambda place: wider()[place], place)
                eager = functools.partial(self._unoptimized, batch, place)
                sizes = functools.partial(self._of_magnitudes, batch, place)
                yield Difference(
                    self._probe, batch, plain, xla, where, precision, truth, sizes, eager
                )

    def _of_magnitudes(self, batch: Batch, place: int) -> np.ndarray | None:
        magnitudes = batch._replace(arrays=[np.abs(each) for each in batch.arrays])
        return self._in_a_wider_type(magnitudes)[place]

    def _unoptimized(self, batch: Batch, place: int) -> np.ndarray:
        return widen(self._plain.run_eagerly(batch.arrays)[place])

    def _movement(self, batch: Batch, expected: list[np.ndarray], seed: int) -> list[np.ndarray]:
        """How far each of plain's results moves when the inputs move by one rounding."""
        rng, count = np.random.default_rng(seed), len(batch.arrays)
        fixed = 0 if self._probe.case.match is Match.SMOOTH else count - self._plain.incoming
        if fixed == count:
            return []
        nudged = batch.arrays[:fixed] + [_nudged(each, rng) for each in batch.arrays[fixed:]]
        try:
            results = self._plain(nudged)
        except tf.errors.OpError:
            return []
        distances = (np.abs(widen(a) - widen(b)) for a, b in zip(results, expected, strict=True))
        return [np.where(np.isfinite(each), each, 0) for each in distances]

    @functools.cached_property
    def _wider_form(self) -> PlainForm | None:
        for dtype in _WIDER.get(self._probe.dtype, ()):
            try:
                form = PlainForm(dataclasses.replace(self._probe, dtype=dtype))
                form([np.ones(each.shape, _numpy_type(each.dtype)) for each in form.inputs])
                return form
            except (TypeError, ValueError, tf.errors.OpError):
                continue
        return None

    def _in_a_wider_type(self, batch: Batch) -> Sequence[np.ndarray | None]:
        form, unknown = self._wider_form, [None] * len(self._plain.traced.outputs)
        if form is None:
            return unknown
        pairs = zip(batch.arrays, form.inputs, strict=True)
        try:
            results = form([array.astype(_numpy_type(spec.dtype)) for array, spec in pairs])
        except tf.errors.OpError:
            return unknown
        return [widen(each) for each in results]


_WIDER = {
    "float16": ("float32",),
    "bfloat16": ("float32",),
    "float32": ("float64",),
    "complex64": ("complex128",),
}


def _numpy_type(name: str | None) -> type:
    return tf.as_dtype(name).as_numpy_dtype


def is_within(actual: np.ndarray, expected: np.ndarray, allowed: np.ndarray | float) -> np.ndarray:
    """NaN and infinity must be in the same places. The two zeros count as equal."""
    is_close = np.isfinite(expected) & (np.abs(actual - expected) <= allowed)
    return np.asarray(is_close | (actual == expected) | (np.isnan(actual) & np.isnan(expected)))


def widen(array: np.ndarray) -> np.ndarray:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _least_precise(arrays: Sequence[np.ndarray]) -> tf.DType:
    dtypes = [tf.as_dtype(each.dtype).real_dtype for each in arrays]
    floats = [dtype for dtype in dtypes if dtype.is_floating]
    return max(floats, key=lambda dtype: TOLERANCES[dtype.name], default=tf.float64)


def _nudged(array: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    dtype = tf.as_dtype(array.dtype)
    if not is_inexact(dtype):
        return array
    steps = np.where(rng.random(array.shape) < 0.5, -1, 1) * limits_of(dtype).epsilon
    return np.asarray(widen(array) * (1 + steps)).astype(array.dtype)
