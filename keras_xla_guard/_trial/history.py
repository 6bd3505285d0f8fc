"""What trials have found of each region so far, as values that any thread may read."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from keras_xla_guard._build.region import Region, ShapeKey

# The shapes of those of a step's inputs whose shapes the trace does not know.
Signature = tuple[tuple[int, ...], ...]


@dataclasses.dataclass(frozen=True)
class RegionHistory:
    approved: frozenset[ShapeKey] = frozenset()
    # Keys that run plain for good, such as those with an empty input.
    refused: frozenset[ShapeKey] = frozenset()
    # Whether every key that is not approved by now runs plain for good.
    is_closed: bool = False
    # Trials in a row that failed in a way that other inputs might not repeat.
    chance_failures: int = 0
    # Whether XLA has once made a NaN that plain did not, and whether plain has made an infinity.
    has_made_nans: bool = False
    has_met_infinities: bool = False
    # The first few keys, each with its step's signature, until it is clear which sizes vary.
    first_keys: tuple[tuple[ShapeKey, Signature], ...] = ()
    is_variation_known: bool = False

    def is_decided(self, key: ShapeKey) -> bool:
        return self.is_closed or key in self.approved or key in self.refused


History = Mapping[Region, RegionHistory]
UNTRIED = RegionHistory()
