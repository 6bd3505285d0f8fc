"""What travels between the two machines. It needs neither TensorFlow nor JAX.

The files are pickles, so read only your own.
"""

from __future__ import annotations

import hashlib
import lzma
import pickle
from pathlib import Path
from typing import Any, NamedTuple

_VERSION = 1


class Noise(NamedTuple):
    """Stands for an array of floats that is too large to carry."""

    mean: float
    deviation: float


class Program(NamedTuple):
    hlo: str
    # The arguments of each call. The HLO has their types and shapes.
    calls: list[list[bytes | Noise]]
    # The argument that each of the last results replaces.
    updated: list[int]
    # Stock XLA has no flag. A region's is the last result before the updates.
    has_flag: bool


def digest(call: list[bytes]) -> bytes:
    return hashlib.sha256(b"".join(call)).digest()[:8]


def write(path: Path, content: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(lzma.compress(pickle.dumps((_VERSION, content)), preset=2))


def read(path: Path) -> Any:
    version, content = pickle.loads(lzma.decompress(path.read_bytes()))
    if version != _VERSION:
        raise ValueError(f"{path} has format {version}, not {_VERSION}. Record it again.")
    return content
