"""One thread on which the guard plans, compiles and verifies while real steps go on."""

from __future__ import annotations

import atexit
import concurrent.futures
import os
import queue
import threading
from collections.abc import Callable
from typing import Any

from keras_xla_guard._compat import shutdown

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
        if shutdown.CAN_LEAVE_A_THREAD_RUNNING:
            shutdown.block_this_thread_at_exit()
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
        if not shutdown.CAN_LEAVE_A_THREAD_RUNNING:
            self._busy.acquire()
        elif not self._busy.acquire(timeout=_GRACE_SECONDS):
            shutdown.skip_destructors()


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
