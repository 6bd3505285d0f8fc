"""Writes into a folder that other processes may be reading."""

from __future__ import annotations

import pathlib
import secrets


def write_atomically(path: pathlib.Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Not a temporary file, whose permissions would shut out the others who share the folder.
    scratch = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        scratch.write_bytes(content)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
