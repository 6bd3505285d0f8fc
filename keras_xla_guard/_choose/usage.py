"""How much time the steps of one trace take, in all and for each shape. It needs no TensorFlow."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Hashable

_MOST_SHAPES = 1024
_RECENT = 9


class _Times:
    """The latest times of some steps, plain and in XLA."""

    def __init__(self) -> None:
        self.steps = 0
        self._recent = [collections.deque[float](maxlen=_RECENT) for _ in range(2)]

    def add(self, in_xla: bool, seconds: float) -> None:
        self._recent[in_xla].append(seconds)

    def scale(self, in_xla: bool, factor: float) -> None:
        self._recent[in_xla] = collections.deque(
            (t * factor for t in self._recent[in_xla]), _RECENT
        )

    def typical(self, in_xla: bool) -> float:
        # The low median, so that one stall among two steps does not make a job look long.
        return statistics.median_low(self._recent[in_xla]) if self._recent[in_xla] else 0.0


class Usage:
    """Every step is counted, and some are timed."""

    def __init__(self) -> None:
        self._all = _Times()
        self._by_shape: dict[Hashable, _Times] = collections.defaultdict(_Times)
        self.timed_steps = self.steps_in_xla = 0

    def count(self, signature: Hashable, in_xla: bool, steps: int = 1) -> None:
        if len(self._by_shape) >= _MOST_SHAPES and signature not in self._by_shape:
            self._by_shape.clear()
        self._all.steps += steps
        self._by_shape[signature].steps += steps
        self.steps_in_xla += steps * in_xla

    def record(self, signature: Hashable, in_xla: bool, seconds: float) -> None:
        self.timed_steps += 1
        self._all.add(in_xla, seconds)
        self._by_shape[signature].add(in_xla, seconds)

    def scale_xla_times(self, factor: float) -> None:
        """For a new plan, whose steps take that share of the last one's time."""
        for times in (self._all, *self._by_shape.values()):
            times.scale(True, factor)

    @property
    def steps(self) -> int:
        return self._all.steps

    def step_seconds(self, in_xla: bool, signature: Hashable = None) -> float:
        """That of all shapes, if `signature` has not been timed. 0 if none has."""
        own = self._by_shape.get(signature)
        return (own.typical(in_xla) if own else 0.0) or self._all.typical(in_xla)

    def steps_with(self, signature: Hashable) -> int:
        return self._by_shape[signature].steps if signature in self._by_shape else 0

    def frequency(self, signature: Hashable) -> float:
        """The share of later steps that will have `signature`. One sighting proves nothing."""
        earlier = self.steps_with(signature)
        return earlier / self.steps if earlier > 1 or earlier == self.steps > 0 else 0.0
