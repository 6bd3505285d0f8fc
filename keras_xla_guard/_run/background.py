"""One thread on which the guard plans, compiles and verifies while real steps go on."""

from __future__ import annotations

import atexit
import concurrent.futures
import ctypes
import os
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any

from keras_xla_guard._compat import tf_internals

# Work that is nearly done is waited for, which is the tidiest way out.
_GRACE_SECONDS = 0.2
Future = concurrent.futures.Future


class _Worker:
    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock, self._busy = threading.Lock(), threading.Lock()
        self._is_exiting = False

    @property
    def is_busy(self) -> bool:
        return self._busy.locked()

    def submit(self, work: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._queue.put((work, future))
        with self._lock:
            if self._thread is None:
                # A pool's threads are joined at exit, and XLA cannot be interrupted.
                self._thread = threading.Thread(
                    target=self._serve, name="keras_xla_guard", daemon=True
                )
                self._thread.start()
        return future

    def _serve(self) -> None:
        while True:
            self._run(*self._queue.get())

    def _run(self, work: Callable[[], Any], future: Future[Any]) -> None:
        with self._busy:
            if not self._is_exiting and future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except BaseException as error:
                    future.set_exception(error)

    def stop(self) -> None:
        self._is_exiting = True
        if not self._busy.acquire(timeout=_GRACE_SECONDS) and not _skip_destructors():
            self._busy.acquire()


def _skip_destructors() -> bool:
    """Lets Python finish as usual, and then ends the process with its status at once.

    C++ destructors would tear XLA down under the running compilation, and the process would crash.
    Returns False where the C library has no way to arrange that.
    """
    libc = ctypes.CDLL(None) if os.name == "posix" else None
    if libc is None or not hasattr(libc, "on_exit"):
        return False
    tf_internals.keep_runtime_alive()
    # The thread keeps the script's globals alive, and with them any file that it has left open.
    # Python clears them, and so flushes that file, only if their module is alive too.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(sys.modules["__main__"]))
    # These run in reverse order, and before every destructor that was registered earlier.
    libc.on_exit(ctypes.cast(libc["_exit"], ctypes.c_void_p), None)
    libc["__cxa_atexit"](ctypes.cast(libc.fflush, ctypes.c_void_p), None, None)
    return True


def submit(work: Callable[[], Any]) -> Future[Any]:
    return _worker.submit(work)


def is_busy() -> bool:
    """While it is, steps share the machine with it, and their times say little."""
    return _worker.is_busy


def _start_afresh() -> None:
    """A forked child has no thread, and may have inherited its locks."""
    global _worker
    _worker = _Worker()


_worker = _Worker()
atexit.register(lambda: _worker.stop())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
