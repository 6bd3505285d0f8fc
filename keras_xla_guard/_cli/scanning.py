"""Finds the error that matters in a log of any length, holding only a part of it at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from keras_xla_guard._diagnose import errors

_LONGEST_MESSAGE = 100_000


def last_failure(pieces: Iterable[str]) -> errors.Failure | None:
    """XLA's last failure, which often brings other errors after it. Or else the last error."""
    best = None
    for message, is_overlap in _messages(pieces):
        failure = errors.read(message)
        if failure is None:
            continue
        # An overlap may hold only the end of a message that has been read in full.
        is_remnant = is_overlap and failure.cause in ("compile-error", "shapes")
        if best is None or _weight(failure) >= _weight(best) + is_remnant:
            best = failure
    return best


def _weight(failure: errors.Failure) -> int:
    if failure.is_xla:
        # That message follows the one that says what is missing.
        return 2 if failure.cause == "kernel-compiler" else 3
    return int(failure.cause not in errors.NOTICES)


def _messages(pieces: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """The log, cut where each message starts. A long stretch comes in parts that overlap."""
    pending, is_overlap = "", False
    for piece in pieces:
        pending += errors.squeeze(piece)
        start = 0
        for match in errors.MESSAGE_START.finditer(pending):
            if match.start():
                yield pending[start : match.start()], is_overlap
                start, is_overlap = match.start(), False
        pending = pending[start:]
        if len(pending) > 2 * _LONGEST_MESSAGE:
            yield pending, is_overlap
            pending, is_overlap = pending[-_LONGEST_MESSAGE:], True
    yield pending, is_overlap
