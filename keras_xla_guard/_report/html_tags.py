"""Builds HTML in which text is escaped unless it is known to be markup."""

from __future__ import annotations

import html
from collections.abc import Sequence

from keras_xla_guard._report.text import printable


class Markup(str):
    """What `tag` has made."""


def tag(name: str, *children: str, kind: str = "", **attributes: str) -> Markup:
    """`kind` is the element's class."""
    pairs = {"class": kind, **attributes}.items()
    written = "".join(f' {key}="{_escaped(value)}"' for key, value in pairs if value)
    inner = "".join(each if isinstance(each, Markup) else _escaped(each) for each in children)
    return Markup(f"<{name}{written}>{inner}</{name}>")


def folded(summary: str, children: Sequence[str]) -> str:
    """Opens on a click, without a script."""
    return tag("details", tag("summary", summary), *children) if children else ""


def _escaped(text: str) -> str:
    return html.escape(printable(text))
