"""What Python tells of its threads only by private names."""

from __future__ import annotations

import sys
import threading


def running_threads() -> set[int]:
    """Their identifiers, also of those that `threading` has not started."""
    return set(sys._current_frames())


def module_run_by(thread: threading.Thread) -> str | None:
    code = getattr(thread, "_target", None) or type(thread)
    return getattr(code, "__module__", None)
