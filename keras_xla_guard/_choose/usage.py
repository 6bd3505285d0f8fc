"""How much time the steps of one trace take, in all and for each shape. It needs no TensorFlow."""

from __future__ import annotations

import collections
import dataclasses
import statistics
from collections.abc import Hashable

_MOST_SHAPES = 4096
_RECENT = 9


@dataclasses.dataclass
class _Tally:
    steps: int = 0
    recent: collections.deque[float] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=_RECENT)
    )

    @property
    def step_seconds(self) -> float:
        # The low median, so that one stall among two steps does not make a job look long.
        return statistics.median_low(self.recent) if self.recent else 0.0


class Usage:
    """Every step is counted, and some are timed."""

    def __init__(self) -> None:
        self._all = _Tally()
        self._by_shape: dict[Hashable, _Tally] = collections.defaultdict(_Tally)
        self.timed_steps = 0

    def count(self, signature: Hashable, steps: int = 1) -> None:
        if len(self._by_shape) >= _MOST_SHAPES and signature not in self._by_shape:
            self._by_shape.clear()
        self._all.steps += steps
        self._by_shape[signature].steps += steps

    def record(self, signature: Hashable, seconds: float) -> None:
        self.timed_steps += 1
        # The first step also sets the function up.
        if self.timed_steps > 1:
            self._all.recent.append(seconds)
            self._by_shape[signature].recent.append(seconds)

    def rescale(self, factor: float) -> None:
        """Steps take `factor` times as long from now on."""
        for tally in (self._all, *self._by_shape.values()):
            tally.recent = collections.deque((each * factor for each in tally.recent), _RECENT)

    @property
    def steps(self) -> int:
        return self._all.steps

    @property
    def step_seconds(self) -> float:
        return self._all.step_seconds

    def steps_with(self, signature: Hashable) -> int:
        return self._by_shape[signature].steps if signature in self._by_shape else 0
