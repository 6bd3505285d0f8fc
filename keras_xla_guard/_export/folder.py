"""Writes a SavedModel so that a failure leaves its folder as it was."""

from __future__ import annotations

import os
import pathlib
import tempfile
from collections.abc import Callable

# In the order in which they are put in place: a server takes the graph as the sign of a model.
_PARTS = ("assets", "variables", "fingerprint.pb", "saved_model.pb")


def checked(folder: str | os.PathLike[str]) -> pathlib.Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise TypeError(f"`folder` must be a path. Received: {folder!r:.200}")
    if "://" in os.fspath(folder):
        raise ValueError(f"`export` writes to a local folder. Copy it to {folder} afterwards.")
    path = pathlib.Path(folder).expanduser().absolute()
    if not _nearest_existing(path).is_dir():
        raise NotADirectoryError(f"{_nearest_existing(path)} is a file, and not a folder.")
    taken = [name for name in _PARTS if (path / name).exists()]
    if taken and _PARTS[-1] not in taken:
        raise FileExistsError(f"{path} is no SavedModel, and its {taken[0]!r} would be replaced.")
    return path


def _nearest_existing(path: pathlib.Path) -> pathlib.Path:
    return next(each for each in (path, *path.parents) if each.exists())


def write(path: pathlib.Path, save: Callable[[str], None]) -> None:
    """An earlier model in the folder is replaced, and other files there stay."""
    with tempfile.TemporaryDirectory(prefix=".export-", dir=_nearest_existing(path)) as scratch:
        new, old = pathlib.Path(scratch, "new"), pathlib.Path(scratch, "old")
        save(str(new))
        if path.exists():
            old.mkdir()
            moves = [(path / name, old / name) for name in reversed(_PARTS)]
            _move_all_or_none(moves + [(new / name, path / name) for name in _PARTS])
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            new.rename(path)


def _move_all_or_none(moves: list[tuple[pathlib.Path, pathlib.Path]]) -> None:
    done = []
    try:
        for source, destination in moves:
            if source.exists():
                done.append((source.rename(destination), source))
    except BaseException:
        for moved, source in reversed(done):
            moved.rename(source)
        raise
