"""Lets one thread stop another's work between its stages. XLA itself cannot be interrupted."""

from __future__ import annotations

import contextvars
import threading

_request: contextvars.ContextVar[threading.Event] = contextvars.ContextVar("cancellation")


class Cancelled(BaseException):
    """It is no `Exception`, so that nothing takes it for a fault and tries something else."""


def cancel_this_thread_on(request: threading.Event) -> None:
    _request.set(request)


def stop_if_cancelled() -> None:
    request = _request.get(None)
    if request is not None and request.is_set():
        raise Cancelled
