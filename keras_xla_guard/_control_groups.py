"""The memory limits that Linux's control groups, of version 1 or 2, set for this process."""

from __future__ import annotations

import pathlib
from collections.abc import Iterator
from typing import NamedTuple

_PROCESS = pathlib.Path("/proc/self")


class _Names(NamedTuple):
    """What one version calls a group's files, and the entries of its `memory.stat`."""

    limits: tuple[str, ...]
    usage: str
    file_cache: tuple[str, ...]
    mapped_files: str


# By the type of the file system.
_NAMES = {
    "cgroup": _Names(
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
        "total_mapped_file",
    ),
    "cgroup2": _Names(
        ("memory.max", "memory.high"),
        "memory.current",
        ("active_file", "inactive_file"),
        "file_mapped",
    ),
}


def free_bytes_by_group() -> Iterator[int]:
    """What each group with a limit has left, from the process's own group outwards."""
    for folder, names in _enclosing_groups():
        texts = [_read(folder / name) for name in names.limits]
        limits = [int(text) for text in texts if text.isdigit()]
        if not limits:
            continue
        usage = _read(folder / names.usage)
        if not usage.isdigit():
            yield 0  # Room that is not known is not there.
            continue
        lines = _read(folder / "memory.stat").splitlines()
        statistics = {name: int(value) for name, value in map(str.split, lines)}
        # Version 1 also tells the limits of the outer groups that a container hides.
        limit = min(*limits, statistics.get("hierarchical_memory_limit", limits[0]))
        # The kernel drops cached files to make room. Mapped ones, such as libraries, are in use.
        cached = sum(statistics.get(name, 0) for name in names.file_cache)
        reclaimable = max(cached - statistics.get(names.mapped_files, 0), 0)
        yield limit - max(int(usage) - reclaimable, 0)


def _enclosing_groups() -> Iterator[tuple[pathlib.Path, _Names]]:
    own = _own_groups()
    for line in _read(_PROCESS / "mountinfo").splitlines():
        mount, _, file_system = line.partition(" - ")
        kind, *_, options = file_system.split()
        if kind not in own or (kind == "cgroup" and "memory" not in options.split(",")):
            continue
        root, mount_point = mount.split()[3:5]
        # A container mounts only its own part of the hierarchy, possibly under another name.
        inner = pathlib.PurePosixPath()
        if own[kind].is_relative_to(root) and ".." not in own[kind].parts:
            inner = own[kind].relative_to(root)
        for group in (inner, *inner.parents):
            yield pathlib.Path(mount_point, group), _NAMES[kind]


def _own_groups() -> dict[str, pathlib.PurePosixPath]:
    groups = {}
    for line in _read(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            groups["cgroup2"] = pathlib.PurePosixPath(path)
        elif "memory" in controllers.split(","):
            groups["cgroup"] = pathlib.PurePosixPath(path)
    return groups


def _read(path: pathlib.Path) -> str:
    """Empty for a file that this system or this group does not have."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
