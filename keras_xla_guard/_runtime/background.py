"""One thread on which the guard plans, compiles and verifies while real steps go on."""

from __future__ import annotations

import atexit
import concurrent.futures
import contextlib
import os
import queue
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from keras_xla_guard._report import log
from keras_xla_guard._trial.cancellation import Cancelled, cancel_this_thread_on, stop_if_cancelled

Future = concurrent.futures.Future
_STILL_WAITING = "keras_xla_guard: XLA cannot be interrupted. Exiting once its compilation ends."


class _Worker:
    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock, self._busy = threading.Lock(), threading.Lock()
        self._is_exiting, self._has_ended = threading.Event(), threading.Event()

    @property
    def is_busy(self) -> bool:
        return self._busy.locked()

    def submit(self, work: Callable[[], Any]) -> Future[Any]:
        """Work that the exit cancels never ends, so steps in exit handlers go on as they are."""
        future: Future[Any] = Future()
        with self._lock:
            if self._is_exiting.is_set():
                return future
            if self._thread is None:
                # Python would join any other kind of thread before `stop` could cancel its work.
                thread = threading.Thread(target=self._serve, name="keras_xla_guard", daemon=True)
                thread.start()
                self._thread = thread
            self._queue.put((work, future))
        return future

    def _serve(self) -> None:
        cancel_this_thread_on(self._is_exiting)
        with contextlib.suppress(Cancelled):
            while True:
                self._run(*self._queue.get())
        self._has_ended.set()

    def _run(self, work: Callable[[], Any], future: Future[Any]) -> None:
        stop_if_cancelled()
        with self._busy:
            try:
                future.set_result(work())
            except Cancelled:
                raise
            except BaseException as error:
                future.set_exception(error)

    def stop(self) -> None:
        """Cancels all work, and waits for the stage that is under way.

        Not even Ctrl-C ends the wait: a shutdown under a running compilation crashes the process.
        """
        with self._lock:
            self._is_exiting.set()
        if self._thread is None:
            return
        self._queue.put((stop_if_cancelled, Future()))  # This wakes an idle thread.
        while not self._has_ended.is_set():
            try:
                self._has_ended.wait()
            except BaseException:
                log.emit(_STILL_WAITING, is_warning=True)
        self._thread.join()
        # Dropped work refers to the script's objects, whose destructors are still to run.
        self._queue = queue.SimpleQueue()
        _order_for_clearing(vars(sys.modules["__main__"]))


def _order_for_clearing(names: dict[str, object]) -> None:
    """Puts the script's latest objects first, and its modules, classes and functions last.

    On Python 3.13, a module that TensorFlow imports keeps `__main__` alive. Python then clears its
    names from first to last, so a destructor would find the script's imports gone.
    """
    definitions = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
    for name in sorted(reversed(names), key=lambda name: isinstance(names[name], definitions)):
        names[name] = names.pop(name)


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
