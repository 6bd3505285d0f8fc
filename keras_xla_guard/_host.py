"""The machine that this process runs on. It needs no TensorFlow."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import platform


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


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
