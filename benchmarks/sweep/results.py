"""What became of each subject, and the file that keeps it between runs."""

from __future__ import annotations

import dataclasses
import json
import pathlib
from typing import Literal

FORMAT_VERSION = 1
Status = Literal["agrees", "disagrees", "not-plain", "no-recipe"]


@dataclasses.dataclass
class Result:
    status: Status
    detail: str = ""
    ops_in_xla: int = 0
    ops_outside: int = 0
    # Each with its "id", "op", "outcome" and "what_happened".
    findings: list[dict[str, str]] = dataclasses.field(default_factory=list)
    cpu_seconds: float = 0.0

    @property
    def runs_plain(self) -> bool:
        return self.status in ("agrees", "disagrees")

    @property
    def is_wholly_in_xla(self) -> bool:
        ran_plain = any(finding["outcome"] == "plain" for finding in self.findings)
        return self.ops_in_xla > 0 and not self.ops_outside and not ran_plain


def load(path: pathlib.Path, libraries: str) -> dict[str, Result]:
    if not path.exists():
        return {}
    saved = json.loads(path.read_text())
    is_ours = isinstance(saved, dict) and saved.get("version") == FORMAT_VERSION
    if not is_ours or saved.get("libraries") != libraries:
        raise ValueError(f"it is not a version {FORMAT_VERSION} sweep with {libraries}")
    return {key: Result(**fields) for key, fields in saved["results"].items()}


def merge(path: pathlib.Path, libraries: str, key: str, result: Result) -> None:
    results = {**load(path, libraries), key: result}
    fields = {name: dataclasses.asdict(each) for name, each in sorted(results.items())}
    saved = {"version": FORMAT_VERSION, "libraries": libraries, "results": fields}
    # By renaming, so that an interrupt cannot leave half a file.
    draft = path.with_name(f"{path.name}.part")
    draft.write_text(json.dumps(saved, indent=1) + "\n")
    draft.replace(path)
