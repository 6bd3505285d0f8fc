"""What the sweep runs: a small function around an op, and the inputs that it takes."""

from __future__ import annotations

import dataclasses
import enum
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

FLOATS = ("float32", "float64", "float16", "bfloat16")
INTEGERS = ("int32", "int64", "int8", "uint8", "uint32")
REALS = FLOATS + INTEGERS
INEXACT = (*FLOATS, "complex64")
NUMBERS = (*REALS, "complex64")
EVERY_TYPE = (*NUMBERS, "bool")


class Match(enum.Enum):
    """How close the two results of a case must be."""

    # Equal. A gradient may still be a sum, and is judged as for STEPS.
    EXACT = enum.auto()
    # Within the tolerance. The op jumps at ties or whole numbers, so it gets no more than that.
    STEPS = enum.auto()
    # Within the tolerance, plus what a rounding of the inputs does to plain's own result.
    SMOOTH = enum.auto()


# As options of `case`.
EXACT: dict[str, Any] = {"match": Match.EXACT}
STEPS: dict[str, Any] = {"match": Match.STEPS}


@dataclasses.dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    # The range of its mild values. Without one: -2 to 2 for floats, and 1 to 9 for integers.
    within: tuple[float, float] | None = None
    # Without one, it has the type that is being swept.
    dtype: str | None = None
    is_variable: bool = False
    # Turns random mild values into valid ones, such as sorted or positive definite.
    arrange: Callable[[np.ndarray], np.ndarray] | None = None
    # The only kinds of hard values that it gets, if it is a setting and not data.
    kinds: tuple[str, ...] | None = None


def data(*shape: int, **fields: Any) -> Input:
    return Input(shape, **fields)


def positive(*shape: int, **fields: Any) -> Input:
    return Input(shape, (1, 3), **fields)


def indices(*shape: int, below: int, dtype: str = "int32", **fields: Any) -> Input:
    return Input(shape, (0, below), dtype, **fields)


@dataclasses.dataclass(frozen=True)
class Case:
    # The ops that it covers, its gradient's included. None for a composition of several.
    ops: tuple[str, ...]
    name: str
    function: Callable[..., Any]
    inputs: tuple[Input, ...]
    dtypes: tuple[str, ...]
    match: Match
    has_gradient: bool

    def probes(self) -> Iterator[Probe]:
        for dtype in self.dtypes:
            yield Probe(self, dtype, is_gradient=False)
            if self.has_gradient and dtype in INEXACT:
                yield Probe(self, dtype, is_gradient=True)


@dataclasses.dataclass(frozen=True)
class Probe:
    """One compilation. A gradient has its own, since its conditions could hide a wrong value."""

    case: Case
    dtype: str
    is_gradient: bool

    def __str__(self) -> str:
        return f"{self.case.name} {self.dtype}{' gradient' * self.is_gradient}"


def case(
    title: str,
    function: Callable[..., Any],
    *inputs: Input,
    dtypes: tuple[str, ...] = NUMBERS,
    match: Match = Match.SMOOTH,
    gradient: bool = True,
) -> Case:
    """`title` is "Op OtherOp", "Op OtherOp/variant", or "/name" for a composition."""
    ops, slash, variant = title.partition("/")
    name = "".join(ops.split()[:1]) + slash + variant
    return Case(tuple(ops.split()), name.lstrip("/"), function, inputs, dtypes, match, gradient)


def raw(op: str, **attrs: Any) -> Callable[..., Any]:
    """The op itself, taking its inputs by position."""

    def call(*inputs: Any) -> Any:
        function = getattr(tf.raw_ops, op)
        names = [name for name in inspect.signature(function).parameters if name not in attrs]
        return function(**dict(zip(names, inputs, strict=False)), **attrs)

    return call


def each_of(ops: str, *inputs: Any, **options: Any) -> list[Case]:
    return [case(op, raw(op), *inputs, **options) for op in ops.split()]
