"""What the guard found, as data."""

from __future__ import annotations

import dataclasses
import os
import pathlib
import traceback
from typing import Any, Protocol

from keras_xla_guard._report.catalogue import KINDS, Kind


@dataclasses.dataclass(frozen=True)
class Source:
    file: str
    line: int
    function: str
    text: str


class Reproducible(Protocol):
    def write(self, folder: pathlib.Path, number: int) -> pathlib.Path:
        """Writes a script that shows the finding, and returns its path."""


@dataclasses.dataclass(frozen=True)
class Finding:
    """One decision. Ops of one type from one line of one layer share a finding."""

    id: str
    op: str = ""
    layer: str = ""
    source: Source | None = None
    # What is particular to this finding, as whole sentences.
    detail: str = ""
    count: int = dataclasses.field(default=1, compare=False)
    evidence: Reproducible | None = dataclasses.field(default=None, compare=False, repr=False)

    @property
    def kind(self) -> Kind:
        return KINDS[self.id]

    @property
    def what_happened(self) -> str:
        return f"{self.kind.cause.format(op=self.op)} {self.detail}".strip()

    def to_dict(self) -> dict[str, Any]:
        fields = dataclasses.asdict(dataclasses.replace(self, evidence=None))
        del fields["evidence"]
        return {
            **fields,
            "outcome": self.kind.outcome,
            "what_happened": self.what_happened,
            "what_the_guard_did": self.kind.action,
            "what_you_can_do": self.kind.advice,
        }


class FindingError(Exception):
    """Ends the guard's work on a function, for a reason that is no fault of the guard's."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.what_happened)
        self.finding = finding


def fault_finding(error: BaseException) -> Finding:
    """For an error that has come out of the guard's own code."""
    if isinstance(error, FindingError):
        return error.finding
    frames = traceback.extract_tb(error.__traceback__)
    place = f" at {os.path.basename(frames[-1].filename)}:{frames[-1].lineno}" if frames else ""
    return Finding("guard-fault", detail=f"{type(error).__name__}{place}: {str(error)[:500]}")
