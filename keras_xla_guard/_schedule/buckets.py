"""Chooses few buckets for many lengths. Each costs a compilation, and each wastes some work."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterator, Mapping

Lengths = tuple[int, ...]
# Below this, a step is mostly dispatch, so a shorter sequence saves next to nothing.
_SHORTEST = 32
# How many times its own work a step may do in a bucket. Where steps are timed, XLA is taken to be
# about twice as fast, so more would lose. Elsewhere few compilations matter more.
_MOST_WASTE_TIMED, _MOST_WASTE = 2.0, 4.0


class Buckets:
    def __init__(
        self,
        seen: Mapping[Lengths, int],
        are_batch_sizes: tuple[bool, ...],
        fits: Callable[[Lengths, Lengths], bool],
        is_timed: bool,
    ) -> None:
        """`seen` counts the steps so far. `fits` says if lengths can be padded to a bucket."""
        self._fits, self._is_timed = fits, is_timed
        self._shortest = tuple(1 if each else _SHORTEST for each in are_batch_sizes)
        self._usual = tuple(_usual(seen, axis) for axis in range(len(are_batch_sizes)))
        self._most_waste = _MOST_WASTE_TIMED if is_timed else _MOST_WASTE
        self.chosen: list[Lengths] = []
        left = dict(seen) if is_timed else {}
        while left:
            # The bucket that would gain most comes first, and so serves all that it can.
            best = max(map(self._rounded_up, left), key=lambda each: self._gain(each, left))
            self.chosen.append(best)
            left = {each: n for each, n in left.items() if not self._holds(best, each)}

    def for_lengths(self, lengths: Lengths) -> Lengths | None:
        """None if they cannot be padded."""
        known = [each for each in self.chosen if self._holds(each, lengths)]
        for bucket in (*(known if self._is_timed else sorted(known)), *self._new_ones(lengths)):
            if self._fits(lengths, bucket):
                self.chosen += [bucket] if bucket not in self.chosen else []
                return bucket
        return None

    def _new_ones(self, lengths: Lengths) -> Iterator[Lengths]:
        """Ever smaller ones, since a model may have a limit, such as a table of positions."""
        bucket = self._rounded_up(lengths)
        yield bucket
        while bucket != lengths:
            longest = max(b for b, n in zip(bucket, lengths, strict=True) if b > n)
            bucket = tuple(b - (b == longest > n) for b, n in zip(bucket, lengths, strict=True))
            yield bucket

    def _rounded_up(self, lengths: Lengths) -> Lengths:
        def rounded(length: int, usual: int, shortest: int) -> int:
            if length <= usual:
                return usual
            power = 1 << (max(length, shortest) - 1).bit_length()
            is_enough = self._is_timed and max(length, shortest) <= power * 3 // 4
            return power * 3 // 4 if is_enough else power

        return tuple(map(rounded, lengths, self._usual, self._shortest))

    def _work(self, lengths: Lengths) -> int:
        """A size that most steps have costs nothing more, so it counts as full."""
        return math.prod(map(max, lengths, self._usual, self._shortest))

    def _holds(self, bucket: Lengths, lengths: Lengths) -> bool:
        is_large_enough = all(b >= n for b, n in zip(bucket, lengths, strict=True))
        return is_large_enough and self._work(bucket) <= self._most_waste * self._work(lengths)

    def _gain(self, bucket: Lengths, seen: Mapping[Lengths, int]) -> float:
        in_xla = self._work(bucket) / _MOST_WASTE_TIMED
        held = (each for each in seen if self._holds(bucket, each))
        return sum(seen[each] * (self._work(each) - in_xla) for each in held)


def _usual(seen: Mapping[Lengths, int], axis: int) -> int:
    """The size that most steps have on that axis, such as a full batch's, or else 0."""
    counts = collections.Counter[int]()
    for lengths, steps in seen.items():
        counts[lengths[axis]] += steps
    ((size, steps),) = counts.most_common(1) or [(0, 0)]
    return size if 2 * steps > counts.total() else 0
