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
import weakref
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
        # It guards the count of work that is queued or under way, and tells of its changes.
        self._lock, self._unfinished = threading.Condition(), 0
        self._is_exiting, self._has_ended = threading.Event(), threading.Event()

    @property
    def is_busy(self) -> bool:
        return self._unfinished > 0

    def is_idle_on(self, thread: threading.Thread) -> bool:
        return thread is self._thread and not self.is_busy

    def stand_back_for(self, step: object) -> None:
        with self._lock:
            _collective_steps.add(step)
            self._lock.wait_for(lambda: not self.is_busy)

    def submit(self, work: Callable[[], Any]) -> Future[Any] | None:
        """Work that the exit cancels never ends, so steps in exit handlers go on as they are."""
        future: Future[Any] = Future()
        with self._lock:
            if self._is_exiting.is_set():
                return future
            if _collective_steps:
                return None
            if self._thread is None:
                # Python would join any other kind of thread before `stop` could cancel its work.
                thread = threading.Thread(target=self._serve, name="keras_xla_guard", daemon=True)
                thread.start()
                self._thread = thread
            self._unfinished += 1
            self._queue.put((work, future))
        return future

    def _serve(self) -> None:
        cancel_this_thread_on(self._is_exiting)
        with contextlib.suppress(Cancelled):
            while True:
                self._run(*self._queue.get())
        self._count_as_ended(sys.maxsize)
        self._has_ended.set()

    def _run(self, work: Callable[[], Any], future: Future[Any]) -> None:
        stop_if_cancelled()
        try:
            future.set_result(work())
        except Cancelled:
            raise
        except BaseException as error:
            future.set_exception(error)
        self._count_as_ended(1)

    def _count_as_ended(self, count: int) -> None:
        with self._lock:
            self._unfinished = max(self._unfinished - count, 0)
            self._lock.notify_all()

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
    """Where a step with collectives has turned up meanwhile, the caller does the work itself."""
    future = _worker.submit(work)
    if future is None:
        future = Future()
        future.set_result(work())
    return future


def stand_back_for(step: object) -> None:
    """Waits for the work that is under way, and takes no more for as long as `step` is alive.

    That is for a step with collectives. XLA makes CUDA graphs as it compiles and first runs code,
    and doing so while another replica runs NCCL can deadlock.
    """
    _worker.stand_back_for(step)


def is_standing_back() -> bool:
    return bool(_collective_steps)


def is_idle_worker(thread: threading.Thread) -> bool:
    return _worker.is_idle_on(thread)


def is_busy() -> bool:
    """While it is, steps share the machine with it, and their times say little."""
    return _worker.is_busy


def _start_afresh() -> None:
    """A forked child has no thread, and may have inherited its locks."""
    global _worker
    _worker = _Worker()


_worker = _Worker()
_collective_steps: weakref.WeakSet[object] = weakref.WeakSet()
atexit.register(lambda: _worker.stop())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
