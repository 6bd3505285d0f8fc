"""The one piece of work that a session has under way, on the step's own thread or beside it."""

from __future__ import annotations

import concurrent.futures
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from keras_xla_guard._run import background


class Work(NamedTuple):
    # It touches nothing of the session's, so any thread may run it.
    run: Callable[[], Any]
    absorb: Callable[[Any], None]


class Done(NamedTuple):
    seconds: float
    was_in_background: bool
    is_start_up: bool


class _Started(NamedTuple):
    future: concurrent.futures.Future[tuple[Any, float]]
    absorb: Callable[[Any], None]
    afterwards: Callable[[float], None] | None
    was_in_background: bool
    is_start_up: bool


class WorkSlot:
    def __init__(self) -> None:
        self._started: _Started | None = None
        self._deadline: float | None = None

    @property
    def is_taken(self) -> bool:
        return self._started is not None

    @property
    def runs_at_once(self) -> bool:
        return self._deadline is None

    def allow_waiting(self, seconds: float | None) -> None:
        """How long the present step waits for work. None has work done on its own thread."""
        self._deadline = None if seconds is None else time.perf_counter() + seconds

    def start(
        self,
        work: Work,
        afterwards: Callable[[float], None] | None = None,
        in_foreground: bool = False,
        is_start_up: bool = True,
    ) -> None:
        is_in_background = not (in_foreground or self.runs_at_once)
        if is_in_background:
            future = background.submit(functools.partial(_timed, work.run))
        else:
            future = concurrent.futures.Future()
            future.set_result(_timed(work.run))
        self._started = _Started(future, work.absorb, afterwards, is_in_background, is_start_up)

    def collect(self) -> Done | None:
        """Takes in the result if it is there in time, and raises what the work has raised."""
        if self._started is None:
            return None
        started = self._started
        timeout = None if self._deadline is None else max(self._deadline - time.perf_counter(), 0)
        if (
            not started.future.done()
            and not concurrent.futures.wait([started.future], timeout).done
        ):
            return None
        self._started = None
        result, seconds = started.future.result()
        started.absorb(result)
        if started.afterwards is not None:
            started.afterwards(seconds)
        return Done(seconds, started.was_in_background, started.is_start_up)


def _timed(run: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return run(), time.perf_counter() - start
