"""Tells the user's files from libraries, and finds the line in them that made a layer."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import os
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from keras_xla_guard._report.findings import Source

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = (_PACKAGE, os.path.dirname(ast.__file__) + os.sep, "<frozen")
_INSTALLED = re.compile(r"[\\/](site|dist)-packages[\\/]")
_UNKNOWN = object()


class _CallSite(NamedTuple):
    call: ast.Call
    source: Source
    # The first and the last line of the function around it.
    span: tuple[int, int]


def is_users(filename: str) -> bool:
    return not filename.startswith(_LIBRARIES) and not _INSTALLED.search(filename)


def line_that_made(layer: Any, stack: Iterable[Any]) -> Source | None:
    """Keras keeps no record of it, so this reads the source for the one call that fits the layer.

    `stack` holds the user's frames. Of several such calls, one in a running function is taken.
    """
    frames, name = list(stack), type(layer).__name__
    sites = [
        site
        for file in {*_imported_files(), *(frame.filename for frame in frames)}
        if name in (text := "".join(linecache.getlines(file)))
        for site in _call_sites(file, text).get(name, ())
        if _could_make(site.call, layer)
    ]
    running = [
        site
        for site in sites
        if any(
            frame.filename == site.source.file and site.span[0] <= frame.lineno <= site.span[1]
            for frame in frames
            if frame.name == site.source.function
        )
    ]
    return next((each[0].source for each in (sites, running) if len(each) == 1), None)


def _imported_files() -> Iterator[str]:
    """A notebook's cells are files to `linecache` alone."""
    # A lazy module would wake up if it were asked for its file.
    loaded = (each for each in list(sys.modules.values()) if type(each) is types.ModuleType)
    modules = (vars(each).get("__file__") for each in loaded)
    return (f for f in (*modules, *list(linecache.cache)) if isinstance(f, str) and is_users(f))


@functools.lru_cache(maxsize=64)
def _call_sites(file: str, text: str) -> dict[str, list[_CallSite]]:
    """By the last name of what is called."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return {}
    lines, sites = text.split("\n"), dict[str, list[_CallSite]]()
    pending: list[tuple[ast.AST, str, tuple[int, int]]] = [(tree, "<module>", (1, len(lines)))]
    for node, function, span in pending:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            function, span = node.name, (node.lineno, node.end_lineno or node.lineno)
        elif isinstance(node, ast.Call):
            name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
            source = Source(file, node.lineno, function, lines[node.lineno - 1].strip())
            sites.setdefault(str(name), []).append(_CallSite(node, source, span))
        pending += [(child, function, span) for child in ast.iter_child_nodes(node)]
    return sites


def _could_make(call: ast.Call, layer: Any) -> bool:
    """Whether the layer has the name and the plain settings that the call spells out."""
    given = {keyword.arg: keyword.value for keyword in call.keywords}
    if not any(isinstance(each, ast.Starred) for each in call.args):
        parameters = list(inspect.signature(type(layer).__init__).parameters)[1:]
        given.update(zip(parameters, call.args, strict=False))
    # Keras names a layer after its class, and then numbers it.
    stem, kind = re.sub(r"_\d+$", "", layer.name).replace("_", ""), type(layer).__name__.lower()
    if stem != kind.replace("_", "") and given.keys().isdisjoint(("name", None)):
        return False
    for name, node in given.items():
        actual = getattr(layer, name or "", _UNKNOWN)
        # Keras turns other settings into something else, as an activation's name into a function.
        is_comparable = isinstance(node, ast.Constant) and type(actual) is type(node.value)
        if is_comparable and actual != node.value:  # type: ignore[attr-defined]
            return False
    return True
