"""Reads the values of `--shape`."""

from __future__ import annotations

import dataclasses
import re

from keras_xla_guard._cli.refusal import Refusal

_FORM = re.compile(
    r"(?:(?P<name>.+)=)?[(\[]?(?P<sizes>[0-9x, ]*)[)\]]?(?::(?P<dtype>\w+))?", re.ASCII
)


@dataclasses.dataclass(frozen=True)
class Given:
    name: str | None
    shape: tuple[int, ...]
    dtype: str | None


def parse(text: str) -> Given:
    match = _FORM.fullmatch(text.strip())
    if match is None:
        raise Refusal(
            f"--shape takes whole numbers, as in 8,32,32,3 or tokens=8,128:int32. Received: {text}"
        )
    sizes = tuple(int(size) for size in re.findall("[0-9]+", match["sizes"]))
    return Given(match["name"], sizes, match["dtype"])
