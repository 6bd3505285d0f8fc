"""The machine that this process runs on. It needs no TensorFlow."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import pathlib
import platform
import sys

import psutil

from keras_xla_guard import _control_groups as control_groups


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def free_bytes() -> int:
    """What this process is known to be able to take still, under all of its limits."""
    free = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        free += control_groups.free_bytes_by_group()
        process = psutil.Process()
        address_space, _ = process.rlimit(psutil.RLIMIT_AS)
        if address_space != psutil.RLIM_INFINITY:
            free.append(address_space - process.memory_info().vms)
    return max(min(free), 0)


def share_of_mappings_in_use() -> float:
    """Linux limits the number of a process's memory mappings. Elsewhere this is 0."""
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as mappings:
        limit = int(pathlib.Path("/proc/sys/vm/max_map_count").read_text())
        return sum(1 for _ in mappings) / limit
    return 0.0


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
