"""What the guard has cost and saved a script, which is what it may stake on further work."""

from __future__ import annotations

import collections
import dataclasses

# The default mode promises a tenth and 0.3 s. The rest is the margin for a cost that was misjudged.
_SHARE_AT_RISK, _SECONDS_AT_RISK = 0.075, 0.1


@dataclasses.dataclass
class Ledger:
    """One for the process. All but `waited` are estimates, in seconds."""

    # What tracing and steps would have taken so far without the guard.
    unguarded: float = 0.0
    lost: float = 0.0
    saved: float = 0.0
    # The part of `lost` during which the script stood still, and the work that it asked for.
    waited: float = 0.0
    # The steps so far of each architecture, which folds and trials share.
    steps: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def can_afford(self, loss: float, seconds_ahead: float) -> bool:
        """Whether the promise holds if work gains nothing, with that much sure to be run yet."""
        at_risk = _SHARE_AT_RISK * (self.unguarded + seconds_ahead) + _SECONDS_AT_RISK
        return self.lost + loss <= at_risk + self.saved


LEDGER = Ledger()
