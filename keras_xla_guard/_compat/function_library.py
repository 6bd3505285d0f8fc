"""The functions that a traced graph holds, whether or not it calls them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


def definitions_in(graph: Any) -> Iterator[Any]:
    """The `FunctionDef` of each."""
    for function in list(graph._functions.values()):
        if hasattr(function, "cached_definition"):
            yield function.cached_definition
