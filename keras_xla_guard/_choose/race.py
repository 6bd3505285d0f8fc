"""Times two plans on real steps. They take turns, so that a noisy machine slows both alike."""

from __future__ import annotations

import collections
import math
import statistics
from collections.abc import Hashable

_STEPS_PER_TURN = 3
_LEAST_SAMPLES, _MOST_SAMPLES = 6, 36
# Without a clear winner after this many steps or seconds, the two are as good as equal.
_MOST_STEPS, _MOST_SECONDS = 150, 20.0


class Race:
    """Side 0 is the champion, and side 1 the challenger."""

    def __init__(self) -> None:
        self._steps, self._seconds = 0, 0.0
        self._samples: dict[Hashable, tuple[list[float], list[float]]] = collections.defaultdict(
            lambda: ([], [])
        )
        self._warm: set[int] = set()

    @property
    def turn(self) -> int:
        return 1 - self._steps // _STEPS_PER_TURN % 2

    def record(self, side: int, signature: Hashable, seconds: float) -> None:
        self._steps += 1
        # The first step of a function also sets it up.
        if side in self._warm:
            self._samples[signature][side].append(math.log(seconds))
            self._seconds += seconds
        self._warm.add(side)

    def ratio(self) -> float | None:
        """The challenger's step time as a share of the champion's, once that is clear."""
        pairs = [pair for pair in self._samples.values() if all(pair)]
        count = sum(min(map(len, pair)) for pair in pairs)
        is_over = self._steps >= _MOST_STEPS or (self._seconds >= _MOST_SECONDS and count >= 2)
        if count < _LEAST_SAMPLES and not is_over:
            return None
        if not pairs:
            # No shape came twice.
            sides = [[t for pair in self._samples.values() for t in pair[side]] for side in (0, 1)]
            return math.exp(statistics.median(sides[1]) - statistics.median(sides[0]))
        # Each time is taken against the champion's usual time for the same shapes.
        champion, challenger = (
            [time - statistics.median(pair[0]) for pair in pairs for time in pair[side]]
            for side in (0, 1)
        )
        gap = statistics.median(challenger)
        spread = statistics.median([*map(abs, champion), *(abs(t - gap) for t in challenger)])
        is_clear = abs(gap) > 0.02 + 8 * spread / math.sqrt(count)
        return math.exp(gap) if is_clear or is_over or count >= _MOST_SAMPLES else None
