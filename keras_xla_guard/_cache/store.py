"""Reads, writes and trims the files of a cache folder, which other processes may be using."""

from __future__ import annotations

import contextlib
import functools
import os
import pathlib
import secrets
from collections.abc import Callable
from typing import TypeVar

MOST_BYTES = 2 << 30
# Only what the guard has written, since the folder may hold the user's files too.
_OWN_FILES = (
    "[0-9a-f]" * 32 + ".json",
    "code-[0-9]/*/*/*.pb",
    # Earlier releases kept lowered regions. Nothing reads them, so they are the first to go.
    "regions-[0-9]/*/" + "[0-9a-f]" * 64,
)
# What decoding raises for a file that is damaged.
_DECODING_ERRORS = (ValueError, KeyError, TypeError, RecursionError, OverflowError)

Content = TypeVar("Content")


class Store:
    """A job can do without its cache, so a file that cannot be used is noted and never raised."""

    def __init__(self, folder: str) -> None:
        self.folder = pathlib.Path(folder)
        # Sentences for the user.
        self.problems: list[str] = []

    def find(self, pattern: str) -> list[str]:
        """The names of the files that match a glob pattern, relative to the folder."""
        try:
            return [os.path.relpath(path, self.folder) for path in self.folder.glob(pattern)]
        except OSError as error:
            self.problems.append(f"{self.folder} could not be read ({error.strerror}).")
            return []

    def read(self, name: str, decode: Callable[[bytes], Content]) -> Content | None:
        """None if the file is missing, unreadable or damaged."""
        path = self.folder / name
        try:
            return decode(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, *_DECODING_ERRORS) as error:
            self.problems.append(f"{path} could not be read ({error!r:.200}).")
            return None

    def write(self, name: str, content: bytes) -> None:
        _trim(self.folder)
        try:
            _write_atomically(self.folder / name, content)
        except OSError as error:
            self.problems.append(f"{self.folder} could not be written ({error.strerror or error}).")


@functools.cache
def _trim(folder: pathlib.Path) -> None:
    """Once in a process, deletes the files that were read or written longest ago, to the limit."""
    with contextlib.suppress(OSError):  # Another process may be trimming it.
        own = {path: path.stat() for pattern in _OWN_FILES for path in folder.glob(pattern)}
        excess = sum(status.st_size for status in own.values()) - MOST_BYTES
        for path in sorted(own, key=lambda each: max(own[each].st_atime, own[each].st_mtime)):
            if excess <= 0:
                break
            path.unlink(missing_ok=True)
            excess -= own[path].st_size


def _write_atomically(path: pathlib.Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not a temporary file, whose permissions would shut out the others who share the folder.
    scratch = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        scratch.write_bytes(content)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
