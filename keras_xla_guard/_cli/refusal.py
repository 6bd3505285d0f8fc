"""How the command turns down what it was given."""

from __future__ import annotations

_LONGEST_REASON = 200


class Refusal(Exception):
    """Shown as one line, without a traceback."""


def unreadable(path: str, error: OSError) -> Refusal:
    return Refusal(f"cannot read {path}: {error.strerror or error}.")


def reason(error: BaseException) -> str:
    """A library's error, cut down to fit in a line."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= _LONGEST_REASON else f"{text[:_LONGEST_REASON].rstrip()}..."
