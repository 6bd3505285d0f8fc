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
# A side whose best step takes this many times the other's usual one is beaten already.
_FAR_BEHIND = math.log(2.5)


class Race:
    """Side 0 is the champion, and side 1 the challenger."""

    def __init__(self, champion_seconds: float = 0.0) -> None:
        """`champion_seconds` is its usual step so far, if that is known."""
        self._steps, self._seconds = 0, 0.0
        self._known = math.log(champion_seconds) if champion_seconds else None
        self._samples: dict[Hashable, tuple[list[float], list[float]]] = collections.defaultdict(
            lambda: ([], [])
        )

    @property
    def turn(self) -> int:
        return 1 - self._steps // _STEPS_PER_TURN % 2

    def record(self, side: int, signature: Hashable, seconds: float) -> None:
        self._steps += 1
        self._samples[signature][side].append(math.log(max(seconds, 1e-9)))
        self._seconds += seconds

    def ratio(self) -> float | None:
        """The challenger's step time as a share of the champion's, once that is clear."""
        if (gap := self._decisive_gap()) is not None:
            return math.exp(gap)
        pairs = [pair for pair in self._samples.values() if all(pair)]
        count = sum(min(map(len, pair)) for pair in pairs)
        is_over = self._steps >= _MOST_STEPS or (self._seconds >= _MOST_SECONDS and count >= 2)
        # Each further shape uses up a sample to set its scale.
        if count < _LEAST_SAMPLES + len(pairs) - 1 and not is_over:
            return None
        if not pairs:
            # No shape came twice.
            sides = [[t for pair in self._samples.values() for t in pair[side]] for side in (0, 1)]
            return math.exp(statistics.median(sides[1]) - statistics.median(sides[0]))
        # Each time is taken against the champion's usual time for the same shapes.
        champion, challenger = (
            [time - statistics.median_low(pair[0]) for pair in pairs for time in pair[side]]
            for side in (0, 1)
        )
        gap = statistics.median(challenger)
        # A time that is its own median says nothing about the noise.
        errors = [abs(t) for t in (*champion, *(t - gap for t in challenger)) if t]
        spread = statistics.median(errors) if errors else 0.0
        is_clear = abs(gap) > 0.02 + 8 * spread / math.sqrt(count)
        return math.exp(gap) if is_clear or is_over or count >= _MOST_SAMPLES else None

    def _decisive_gap(self) -> float | None:
        for champion, challenger in self._samples.values():
            # A stall makes a step slower and never faster, so it takes two slow ones to tell.
            is_comparable = len(self._samples) == 1 and self._known is not None
            champion = champion or [self._known or 0.0] * 2 * is_comparable
            if len(challenger) >= 2 and champion and min(challenger) - min(champion) > _FAR_BEHIND:
                return min(challenger) - min(champion)
            if len(champion) >= 2 and challenger and min(champion) - min(challenger) > _FAR_BEHIND:
                return min(challenger) - min(champion)
        return None
