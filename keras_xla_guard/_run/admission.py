"""Which shapes are worth a compilation: the first few, then those that recur, up to a limit."""

from __future__ import annotations

import collections
from collections.abc import Hashable

from keras_xla_guard._options import Options

_MOST_REMEMBERED = 4096


class Admission:
    def __init__(self, options: Options) -> None:
        self._limit = options.max_shapes
        # Where speed is the aim, a shape that may never return is seldom worth it.
        self._at_first_sight = 2 if options.mode == "auto" else 8
        self.approved: set[Hashable] = set()
        self.refused: set[Hashable] = set()
        self._sightings: collections.Counter[Hashable] = collections.Counter()

    @property
    def is_full(self) -> bool:
        return len(self.approved) >= self._limit

    def is_due(self, key: Hashable, has_recurred: bool = False) -> bool:
        """Counts a sighting of a key that is not approved, and says whether to try it now."""
        if self.is_full or key in self.refused:
            return False
        if len(self._sightings) + len(self.refused) >= _MOST_REMEMBERED:
            self._sightings.clear()
            self.refused.clear()
        self._sightings[key] += 1
        count = self._sightings[key]
        if count == 1 and not has_recurred:
            return len(self.approved) < self._at_first_sight
        # A key whose trials settle nothing is tried ever more rarely.
        return count <= 4 or count & (count - 1) == 0
