"""Reads and writes in a folder that other processes may be using."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import pathlib
import secrets

_CHECKSUM_BYTES = 32
MOST_BYTES = 2 << 30
# Only what the guard has written, since the folder may hold the user's files too.
_OWN_FILES = (
    "[0-9a-f]" * 32 + ".json",
    "code-[0-9]/*/*/*.pb",
    # Earlier releases kept lowered regions. Nothing reads them, so they are the first to go.
    "regions-[0-9]/*/" + "[0-9a-f]" * 64,
)


@functools.cache
def trim(folder: str) -> None:
    """Once in a process, deletes the files that were read or written longest ago, to the limit."""
    with contextlib.suppress(OSError):  # Another process may be trimming it.
        own = {p: p.stat() for each in _OWN_FILES for p in pathlib.Path(folder).glob(each)}
        excess = sum(status.st_size for status in own.values()) - MOST_BYTES
        for path in sorted(own, key=lambda each: max(own[each].st_atime, own[each].st_mtime)):
            if excess <= 0:
                break
            path.unlink(missing_ok=True)
            excess -= own[path].st_size


def write_atomically(path: pathlib.Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not a temporary file, whose permissions would shut out the others who share the folder.
    scratch = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        scratch.write_bytes(content)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_checked(path: pathlib.Path, content: bytes) -> None:
    write_atomically(path, hashlib.sha256(content).digest() + content)


def read_checked(path: pathlib.Path) -> bytes | None:
    """What `write_checked` has written, or None if it is damaged."""
    stored = path.read_bytes()
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return content if hashlib.sha256(content).digest() == checksum else None
