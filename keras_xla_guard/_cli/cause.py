"""The parts of an answer of `why`."""

from __future__ import annotations

import dataclasses

XLA = "XLA is the cause."
MAYBE = "XLA may be the cause."
NOT_XLA = "XLA is not the cause."
INSTALLATION = "The installation is the cause, and not the model."
BISECTS = "looks for the op that fails to compile, and runs it outside XLA."


@dataclasses.dataclass(frozen=True)
class Cause:
    what: str
    # What the user can do without the guard.
    by_hand: str
    # What the guard does, to follow "The guard". Empty if it is no help.
    remedy: str = ""
    # The ids that the guard's report may then show.
    findings: tuple[str, ...] = ()
    headline: str = XLA
