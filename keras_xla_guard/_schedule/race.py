"""Times two variants on real steps. They take turns, so that a noisy machine slows both alike."""

from __future__ import annotations

import math
import statistics

from keras_xla_guard._schedule.variants import Shape, Variant

_LAPS_PER_TURN = 2
_LEAST_LAPS, _LEAST_LAPS_TO_WIN, _MOST_LAPS = 4, 12, 24
# Slow steps get fewer laps, and a race in which one side is never timed ends all the same.
_MOST_SECONDS, _MOST_STARTS = 20.0, 120
# A side whose best lap takes this many times the other's is beaten already.
FAR_BEHIND = 1.6
_WIDE = math.log(FAR_BEHIND)
# A challenger must win by more than timing can be trusted.
MARGIN = 0.98
# A few laps may agree by chance, and so show less scatter than any machine has.
_LEAST_NOISE = 0.04


class Race:
    def __init__(self, champion: Variant, challenger: Variant, shape: Shape | None) -> None:
        """Only steps of `shape` count, or with None all steps."""
        self.champion, self.challenger, self._shape = champion, challenger, shape
        # The logarithms of each side's times.
        self._laps: dict[Variant, list[float]] = {champion: [], challenger: []}
        self.starts, self._seconds = 0, 0.0

    def is_for(self, shape: Shape) -> bool:
        return self._shape is None or shape == self._shape

    @property
    def turn(self) -> Variant:
        laps = sum(map(len, self._laps.values()))
        return self.champion if laps // _LAPS_PER_TURN % 2 else self.challenger

    @property
    def has_run_out(self) -> bool:
        return self.starts >= _MOST_STARTS

    def record(self, variant: Variant, seconds: float) -> None:
        if variant == self.turn:
            self._laps[variant].append(math.log(max(seconds, 1e-9)))
            self._seconds += seconds

    def ratio(self) -> float | None:
        """The challenger's step time as a share of the champion's, once that is clear."""
        champion, challenger = self._laps.values()
        laps = min(len(champion), len(challenger))
        if laps < _LAPS_PER_TURN:
            return None
        # A stall makes a lap slower and never faster, so the best laps tell a wide gap soonest.
        gap, is_twice_ahead = (
            min(challenger) - min(champion),
            sorted(challenger)[1] < min(champion) - _WIDE,
        )
        if (gap > _WIDE or is_twice_ahead) and self._shape is not None:
            return math.exp(gap)
        gap = statistics.median(challenger) - statistics.median(champion)
        noise = statistics.median(
            abs(lap - statistics.median(side)) for side in (champion, challenger) for lap in side
        )
        doubt = max(noise, _LEAST_NOISE) / math.sqrt(max(laps - _LEAST_LAPS + 1, 1))
        # A false win would slow the rest of the job, and a false loss only forgoes a gain.
        least = _LEAST_LAPS if gap > 0 else _LEAST_LAPS_TO_WIN
        if laps >= least and abs(gap) > 1 - MARGIN + 6 * doubt:
            return math.exp(gap)
        if laps >= _MOST_LAPS or self._seconds >= _MOST_SECONDS or self.has_run_out:
            # In doubt, the champion stays.
            return math.exp(gap if gap < -2 * doubt else max(gap, 0))
        return None
