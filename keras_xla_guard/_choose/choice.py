"""A way to run a step, by name. It needs no TensorFlow."""

from __future__ import annotations

import dataclasses
import enum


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


@dataclasses.dataclass(frozen=True)
class Choice:
    families: frozenset[Family] = frozenset()
    uses_xla: bool = True

    def toggled(self, family: Family) -> Choice:
        return Choice(self.families ^ {family})

    @property
    def name(self) -> str:
        if not self.uses_xla:
            return "the plain graph"
        name = "XLA in parts" if Family.IN_PARTS in self.families else "XLA"
        outside = sorted(family.value for family in self.families - {Family.IN_PARTS})
        return f"{name} without {' and '.join(outside)}" if outside else name


PLAIN = Choice(uses_xla=False)
MOST_XLA = Choice()
