"""From the bytes of a log to text, a piece at a time."""

from __future__ import annotations

import codecs
import gzip
import io
from collections.abc import Iterator

from keras_xla_guard._cli.refusal import Refusal

PIECE = 1 << 19
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a model",
    b"\x89HDF": "an HDF5 file",
    b"\x89PNG": "a picture",
    b"\xff\xd8\xff": "a picture",
    b"%PDF": "a PDF file",
}


def decode(file: io.BufferedReader, name: str) -> Iterator[str]:
    """Pieces of bounded size, which end with a line unless that line is very long."""
    stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    data = stream.read(PIECE)
    if not data:
        raise Refusal(f"{name} is empty.")
    for start, kind in _NOT_TEXT.items():
        if data.startswith(start):
            raise Refusal(f"{name} is {kind}. `why` reads the text of an error.")
    encoding = next((_MARKS[mark] for mark in _MARKS if data.startswith(mark)), "utf-8")
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    rest = ""
    while data:
        # Without its NULs, the ASCII in UTF-16 reads as UTF-8: it needs no mark, and may be mixed.
        text = rest + decoder.decode(data).replace("\0", "")
        end = max(text.rfind("\n"), text.rfind("\r")) + 1
        if len(text) - end > PIECE:
            end = text.rfind(" ", len(text) - 1000) + 1 or len(text)
        yield text[:end]
        rest, data = text[end:], stream.read(PIECE)
    yield rest
