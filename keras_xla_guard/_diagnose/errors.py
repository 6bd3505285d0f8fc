"""Reads XLA's error messages. It needs no TensorFlow, so that `why` starts at once."""

from __future__ import annotations

import re

_NODE = re.compile(r"\{\{node ([^}\s]+)\}\}|\bnode '?([\w./>-]+)'?|\bNode: '([^']+)'")
_NOISE = re.compile(
    r"\{\{[^}]*\}\}|\[\[.*?\]\]|\[Op:\w+\]|Graph execution error:|on XLA_\w+_JIT"
    r"|xla_guard_\w+(\[.*?\])?|Python Code Location.*"
    r"|tf2xla conversion failed.*|The op is created at.*|Stack trace for op definition.*",
    re.DOTALL,
)
_LONGEST_GIST = 240


def named_nodes(message: str) -> list[str]:
    """The graph nodes that `message` names. The op at fault comes before the calls around it."""
    return [next(name for name in match.groups() if name) for match in _NODE.finditer(message)]


def lacks_a_kernel(message: str) -> bool:
    return "No registered" in message and "OpKernel" in message


def gist(message: str) -> str:
    """What XLA said, as one short sentence without internal names."""
    text = " ".join(_NOISE.sub("", message).split())
    return text if len(text) <= _LONGEST_GIST else f"{text[:_LONGEST_GIST].rstrip()}..."
