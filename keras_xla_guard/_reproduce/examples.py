"""Looks for the smallest inputs that show a fault, and for made-up ones before the user's own."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_xla_guard._compat import tf_internals
from keras_xla_guard._compat.tf_internals import as_array
from keras_xla_guard._graph.definition import Form, define
from keras_xla_guard._graph.function import Function
from keras_xla_guard._graph.handles import new_variable, read
from keras_xla_guard._graph.ir import Value
from keras_xla_guard._reproduce.subject import Subject

# What kernels tend to differ on.
_HARD_VALUES = (0.0, 1.0, -1.0, 0.5, 3.0, 1e-20, 1e9, -1e9, np.inf, -np.inf, np.nan)
_SMALL_SIZES = (1, 2, 4)
_UNKNOWN_SIZE = 2
_TOLERANCES = {2: 2e-2, 4: 1e-3}


class Unkept(NamedTuple):
    shape: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Example:
    arrays: list[np.ndarray]
    is_users_data: bool
    # Whether the fault showed on them when the script was written.
    shows_the_fault: bool


def smallest_example(subject: Subject, seen: Mapping[Value, Any], is_refusal: bool) -> Example:
    shows = _Probe(subject, is_refusal)
    real = [seen.get(value) for value in subject.inputs]
    shapes = [_shape_of(value, each) for value, each in zip(subject.inputs, real, strict=True)]
    smaller = ([tuple(min(n, most) for n in shape) for shape in shapes] for most in _SMALL_SIZES)
    for each in [*smaller, shapes]:
        for arrays in _made_up(each, subject.dtypes):
            if shows(arrays):
                return Example(arrays, is_users_data=False, shows_the_fault=True)
    made_up = next(_made_up(shapes, subject.dtypes))
    is_kept = [each is not None and not isinstance(each, Unkept) for each in real]
    arrays = [as_array(r) if kept else m for r, m, kept in zip(real, made_up, is_kept, strict=True)]
    if not any(is_kept) or not shows(arrays):
        return Example(made_up, is_users_data=False, shows_the_fault=False)
    while (half := next(filter(shows, _halves(arrays)), None)) is not None:
        arrays = half
    return Example(arrays, is_users_data=True, shows_the_fault=True)


def _shape_of(value: Value, seen: Any) -> tuple[int, ...]:
    if seen is not None:
        return seen.shape if isinstance(seen, Unkept) else np.shape(seen)
    sizes = [None] if value.shape.rank is None else value.shape.as_list()
    return tuple(_UNKNOWN_SIZE if size is None else size for size in sizes)


def _made_up(shapes: list[tuple[int, ...]], dtypes: list[tf.DType]) -> Iterator[list[np.ndarray]]:
    generator = np.random.default_rng(0)
    fillers = [
        lambda shape: generator.uniform(0.1, 1, shape).round(2),
        lambda shape: generator.normal(size=shape).round(),
        # Equal elements, as from a sensor that is stuck.
        *[lambda shape: np.full(shape, generator.normal())] * 8,
        *[lambda shape: generator.choice(_HARD_VALUES, shape)] * 48,
    ]
    for fill in fillers:
        yield [_as_type(fill(shape), dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]


def _as_type(numbers: Any, dtype: tf.DType) -> np.ndarray:
    if dtype == tf.string:
        return np.full(np.shape(numbers), b"1", object)
    with np.errstate(all="ignore"):
        is_float = dtype.is_floating or dtype.is_complex
        # Small whole numbers are valid as indices and as labels.
        numbers = numbers if is_float else np.clip(np.nan_to_num(numbers), 0, 3)
        return np.asarray(numbers).astype(dtype.as_numpy_dtype)


def _halves(arrays: list[np.ndarray]) -> Iterator[list[np.ndarray]]:
    """Each way to keep half of one axis of the largest array, and of the arrays that share it."""
    shape = max(arrays, key=np.size).shape
    for axis, first in itertools.product(range(len(shape)), (True, False)):
        size, back = shape[axis], axis - len(shape)
        if size > 1:
            kept = np.arange(size // 2) if first else np.arange(size // 2, size)
            yield [
                each.take(kept, back) if each.ndim >= -back and each.shape[back] == size else each
                for each in arrays
            ]


class _Probe:
    """Says whether some inputs show the fault."""

    def __init__(self, subject: Subject, is_refusal: bool) -> None:
        self._subject, self._is_refusal = subject, is_refusal
        self._plain = Function(define(subject.plain, "plain"))
        self._xla = Function(
            define(subject.for_xla, "op", Form.COMPILED, tf_internals.compiler_setting())
        )

    def __call__(self, arrays: list[np.ndarray]) -> bool:
        try:
            expected = self._run(self._plain, arrays)
        except tf.errors.OpError:
            return False
        try:
            actual = self._run(self._xla, arrays)
        except tf.errors.OpError:
            return self._is_refusal
        return not self._is_refusal and not all(map(_is_close, expected, actual))

    def _run(self, function: Function, arrays: list[np.ndarray]) -> list[np.ndarray]:
        subject, inputs = self._subject, []
        for array, dtype, value in zip(arrays, subject.dtypes, subject.inputs, strict=True):
            tensor = tf.constant(array, dtype)
            inputs.append(
                new_variable(tensor, tensor.device) if value.dtype == tf.resource else tensor
            )
        outputs = function(inputs) + [read(inputs[i], subject.dtypes[i]) for i in subject.written]
        return [as_array(output) for output in outputs]


def _is_close(expected: np.ndarray, actual: np.ndarray) -> bool:
    if expected.shape != actual.shape or expected.dtype.kind in "biuO":
        return np.array_equal(expected, actual)
    tolerance = _TOLERANCES.get(expected.dtype.itemsize, 1e-6)
    expected, actual = expected.astype(np.complex128), actual.astype(np.complex128)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-3)
    with np.errstate(all="ignore"):
        return np.allclose(actual, expected, tolerance, tolerance * scale, equal_nan=True)
