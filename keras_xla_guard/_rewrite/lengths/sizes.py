"""Sizes as formulas in the lengths that vary, and the conditions under which padding is exact.

Two formulas count as one if they agree on some sample lengths. That guess becomes a condition, and
so does every other assumption. Lengths that break one are never padded.
"""

from __future__ import annotations

import operator
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from keras_xla_guard._rewrite.templates import Declined

Lengths = tuple[int, ...]
Operations = Mapping[str, Callable[[Any, Any], Any]]
# By the names of TensorFlow's ops.
ARITHMETIC: Operations = {
    "Add": operator.add,
    "AddV2": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Maximum": max,
    "Minimum": min,
}
COMPARISONS: Operations = {
    "Equal": operator.eq,
    "NotEqual": operator.ne,
    "Less": operator.lt,
    "LessEqual": operator.le,
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
}
_SAMPLES, _MOST_ADDED = 24, 8


class Size:
    """A number that depends on the lengths."""

    def __init__(self, table: Sizes, place: int, samples: tuple[int, ...]) -> None:
        self.table, self.place, self.samples = table, place, samples

    def __repr__(self) -> str:
        return f"<size {self.place}>"

    def __add__(self, other: Dimension) -> Any:
        return self.table.apply("AddV2", self, other)

    def __sub__(self, other: Dimension) -> Any:
        return self.table.apply("Sub", self, other)

    def __rsub__(self, other: Dimension) -> Any:
        return self.table.apply("Sub", other, self)

    def __mul__(self, other: Dimension) -> Any:
        return self.table.apply("Mul", self, other)

    def __floordiv__(self, other: Dimension) -> Any:
        return self.table.apply("FloorDiv", self, other)

    __radd__, __rmul__ = __add__, __mul__


# None stands for a size that only the running step knows, and that padding does not change.
Dimension = Any
Axes = tuple[Dimension, ...]
# Gives a dimension's value, for the true lengths or for those of the bucket.
Reader = Callable[[Dimension], Any]
Condition = Callable[[Reader, Reader], Any]


def padded_axes(axes: Axes | None) -> list[int]:
    return [axis for axis, size in enumerate(axes or ()) if isinstance(size, Size)]


class Sizes:
    """All the formulas of one graph."""

    def __init__(self, seen: Sequence[Lengths]) -> None:
        draw = random.Random(0)
        # Each length moves on its own, so that none is taken for another, or for a constant.
        near = [
            [n + draw.randrange(_MOST_ADDED) for n in draw.choice(seen)] for _ in range(_SAMPLES)
        ]
        columns = zip(*near, strict=True)
        self.lengths = [Size(self, place, each) for place, each in enumerate(columns)]
        self._formulas: list[tuple[str, Dimension, Dimension]] = []
        self._results: dict[tuple[str, Dimension, Dimension], Dimension] = {}
        self._by_samples = {each.samples: each for each in self.lengths}
        self._conditions: dict[Any, tuple[Condition, str]] = {}
        self._slots: dict[Size, int] = {}
        # The op for which conditions are being made.
        self.owner = "an input"

    def apply(self, op: str, first: Dimension, second: Dimension) -> Dimension:
        function, operands = ARITHMETIC[op], (first, second)
        if not padded_axes(operands):
            return None if None in operands else function(first, second)
        if None in operands:
            raise Declined(f"{self.owner} mixes a length with a size that comes from the data")
        if (op, *operands) not in self._results:
            try:
                samples = tuple(map(function, *map(_samples_of, operands)))
            except ZeroDivisionError:
                raise Declined(f"{self.owner} may divide a size by zero") from None
            new = Size(self, len(self.lengths) + len(self._formulas), samples)
            self._formulas.append((op, first, second))
            is_constant = len(set(samples)) == 1
            same = samples[0] if is_constant else self._by_samples.setdefault(samples, new)
            self.require("Equal", new, same)
            self._results[op, first, second] = same
        return self._results[op, first, second]

    def compare(self, op: str, first: Dimension, second: Dimension) -> bool | None:
        """The outcome, if it is the same for all samples. It then has to stay so."""
        if None in (first, second):
            return None
        function = COMPARISONS[op]
        outcome, *others = set(map(function, _samples_of(first), _samples_of(second)))
        if others:
            return None
        self.require(op, first, second, outcome)
        return outcome

    def require(self, op: str, first: Dimension, second: Dimension, holds: bool = True) -> None:
        """For the true lengths, and for those of the bucket too."""
        function = COMPARISONS[op]

        def condition(*readers: Reader) -> Any:
            true, bound = (function(read(first), read(second)) == holds for read in readers)
            return true & bound

        if padded_axes((first, second)) and not (first is second and function(0, 0) == holds):
            self.require_of_both((op, first, second, holds), condition)

    def require_of_both(self, key: Any, condition: Condition) -> None:
        self._conditions.setdefault(key, (condition, self.owner))

    def require_as_an_axis(self, size: Size) -> None:
        if size not in self._conditions:
            self.require_of_both(
                size, lambda true, bound: (true(size) > 0) & (true(size) <= bound(size))
            )

    def same(self, first: Dimension, second: Dimension) -> Dimension:
        """For two sizes that an op needs to be equal."""
        if None in (first, second):
            known = second if first is None else first
            if isinstance(known, Size):
                raise Declined(f"{self.owner} joins a length with a size that comes from the data")
            return known
        self.require("Equal", first, second)
        return second if isinstance(first, Size) else first

    def slot(self, size: Size) -> int:
        """Its place among the shortfalls."""
        return self._slots.setdefault(size, len(self._slots))

    @property
    def slot_count(self) -> int:
        return len(self._slots)

    def reader(self, lengths: Sequence[Any], operations: Operations = ARITHMETIC) -> Reader:
        """With other `operations`, the lengths may be tensors."""
        values = list(lengths)

        def read(size: Dimension) -> Any:
            return values[size.place] if isinstance(size, Size) else size

        for op, first, second in self._formulas:
            values.append(operations[op](read(first), read(second)))
        return read

    def shortfalls(self, true: Reader, bound: Reader) -> list[Any]:
        """By how much each size that the graph asks for is less than it is for the bucket."""
        return [bound(size) - true(size) for size in self._slots]

    def outcomes(self, true: Reader, bound: Reader) -> Iterator[Any]:
        return (condition(true, bound) for condition, _ in self._conditions.values())

    def obstacle(self, lengths: Lengths, bucket: Lengths) -> str:
        """The op that keeps those lengths from being padded to that bucket, or else ""."""
        try:
            true, bound = self.reader(lengths), self.reader(bucket)
        except ZeroDivisionError:
            return "FloorDiv"
        return next((op for holds, op in self._conditions.values() if not holds(true, bound)), "")


def _samples_of(size: Dimension) -> tuple[int, ...]:
    return size.samples if isinstance(size, Size) else (size,) * _SAMPLES
