"""Reads a log a piece at a time."""

from __future__ import annotations

import gzip
import io
import json
from collections.abc import Iterator
from typing import Any

from keras_xla_guard._cli.refusal import Refusal

PIECE = 1 << 19
# What users pass to `why` by mistake.
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a model",
    b"\x89HDF": "an HDF5 file",
    b"\x89PNG": "a picture",
    b"\xff\xd8\xff": "a picture",
    b"%PDF": "a PDF file",
}


def pieces(file: Any, name: str) -> Iterator[str]:
    """They end with a line, unless that line is very long."""
    stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    start = stream.peek(4)
    if not start:
        raise Refusal(f"{name} is empty.")
    for signature, kind in _NOT_TEXT.items():
        if start.startswith(signature):
            raise Refusal(f"{name} is {kind}. `why` reads the text of an error.")
    # Without its NULs, the ASCII in UTF-16 reads as UTF-8: it needs no mark, and may be mixed.
    text = io.TextIOWrapper(stream, json.detect_encoding(start.replace(b"\0", b"")), "replace")
    while piece := text.read(PIECE) + text.readline(PIECE):
        yield piece.replace("\0", "")
