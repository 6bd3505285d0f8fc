"""Reads a log a piece at a time."""

from __future__ import annotations

import gzip
import io
from collections.abc import Iterator
from typing import Any

import charset_normalizer

from keras_xla_guard._cli.refusal import Refusal

PIECE = 1 << 19
# Errors are in English, so any code page reads well enough as UTF-8.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_be", "utf_16_le", "utf_32"]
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
    start = stream.peek(PIECE)
    if not start:
        raise Refusal(f"{name} is empty.")
    for signature, kind in _NOT_TEXT.items():
        if start.startswith(signature):
            raise Refusal(f"{name} is {kind}. `why` reads the text of an error.")
    guess = charset_normalizer.from_bytes(start, cp_isolation=_ENCODINGS).best()
    text = io.TextIOWrapper(stream, guess.encoding if guess else "utf-8", "replace")
    while piece := text.read(PIECE) + text.readline(PIECE):
        # A rotated log starts with NULs.
        yield piece.replace("\0", "")
