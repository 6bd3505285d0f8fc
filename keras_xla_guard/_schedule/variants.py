"""The ways to run a step, and what is known of their speed."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Hashable, Mapping
from typing import NamedTuple

# The shapes of a step's inputs, or of one region's.
Shape = Hashable


class Family(enum.Enum):
    """What a plan can change of the plan with the most XLA. They are tried in this order."""

    CONVOLUTIONS = "convolutions"
    FILTER_GRADIENTS = "filter gradients"
    LOOPS = "loops"
    REWRITTEN = "padded and rewritten ops"
    SCATTERS = "scatters"
    PRODUCTS = "matrix products"
    # This one leaves their ops as they were traced.
    SPEED_PASSES = "speed passes"
    # This one leaves nothing outside, and cuts the step into several regions.
    IN_PARTS = "in parts"


# These leave their ops in XLA.
OTHER_FORMS = frozenset({Family.SPEED_PASSES, Family.IN_PARTS})


class Variant(NamedTuple):
    """The only thing that is built, verified, raced and stored. The user's own function is one."""

    families: frozenset[Family] = frozenset()
    uses_xla: bool = True
    # Whether one call runs a block of steps.
    is_merged: bool = False

    @property
    def single(self) -> Variant:
        return Variant(self.families, self.uses_xla)

    @property
    def merged(self) -> Variant:
        return Variant(self.families, self.uses_xla, True)

    @property
    def outside(self) -> frozenset[Family]:
        return self.families - OTHER_FORMS

    @property
    def name(self) -> str:
        name = "XLA in parts" if Family.IN_PARTS in self.families else "XLA"
        if without := sorted(family.value for family in self.families - {Family.IN_PARTS}):
            name += f" without {' and '.join(without)}"
        name = name if self.uses_xla else "the plain graph"
        return f"{name} with merged steps" if self.is_merged else name


PLAIN = Variant(uses_xla=False)
MOST_XLA = Variant()


@dataclasses.dataclass(frozen=True)
class Search:
    """How far the search for the fastest variant has got. A later fold or process takes it up."""

    # None until the step has been planned.
    first_guess: Variant | None = None
    # Those of which the step has ops, in the order in which to try them.
    families: tuple[Family, ...] = ()
    # The step time of each variant that has raced or been chosen by rule, in any one unit.
    times: Mapping[Variant, float] = dataclasses.field(default_factory=dict)
    # Variants that cannot be built, or that leave nothing to XLA.
    unusable: frozenset[Variant] = frozenset()
    # The shapes for which XLA has made each variant's machine code.
    compiled: Mapping[Variant, frozenset[Shape]] = dataclasses.field(default_factory=dict)
    # The steps in a block, once one has been built. Another number would need other code.
    block: int = 0

    def fastest(self, may_merge: bool = True) -> Variant | None:
        variants = (each for each in self.times if may_merge or not each.is_merged)
        return min(variants, key=self.times.__getitem__, default=None)

    def ratio(self, variant: Variant, other: Variant) -> float | None:
        """The step time of `variant` as a share of the `other`'s, if that is known."""
        if variant == other:
            return 1.0
        is_known = variant in self.times and other in self.times
        return self.times[variant] / self.times[other] if is_known else None
