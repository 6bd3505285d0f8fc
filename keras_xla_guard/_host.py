"""The machine that this process runs on. It needs no TensorFlow."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import pathlib
import platform


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def resident_bytes() -> int:
    return _kibibytes("/proc/self/status", "VmRSS", 0) << 10


def free_bytes() -> int:
    """What this process could still take. Where the system does not tell, there is no limit."""
    limits = [_kibibytes("/proc/meminfo", "MemAvailable", 1 << 50) << 10]
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(pathlib.Path("/sys/fs/cgroup/memory.max").read_text()) - resident_bytes())
    with contextlib.suppress(ImportError):
        import resource

        if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            limits.append(limit - (_kibibytes("/proc/self/status", "VmSize", 0) << 10))
    return min(limits)


def share_of_mappings_in_use() -> float:
    """Linux limits the number of a process's memory mappings. Elsewhere this is 0."""
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as mappings:
        limit = int(pathlib.Path("/proc/sys/vm/max_map_count").read_text())
        return sum(1 for _ in mappings) / limit
    return 0.0


def _kibibytes(path: str, name: str, default: int) -> int:
    with contextlib.suppress(OSError), open(path, encoding="utf-8") as lines:
        return next((int(line.split()[1]) for line in lines if line.startswith(name)), default)
    return default


def release_freed_memory() -> None:
    """glibc keeps what XLA's compiling threads have freed, a third of all that they took."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@functools.cache
def processor() -> str:
    """Its name and its instruction sets, which machine code depends on."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as lines:
        wanted = ("model name", "flags", "Features", "CPU part")
        return "".join(sorted({line for line in lines if line.startswith(wanted)}))
    return platform.machine()
