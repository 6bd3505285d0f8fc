"""Times steps on a device that may still be working when a call returns."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable

import tensorflow as tf

from keras_xla_guard._compat import tf_internals

_STEPS_PER_LAP = 4
# Beside this much work, what a wait takes from the overlap is too little to matter.
_SECONDS_PER_LAP = 0.5


class Stopwatch(threading.local):
    """A GPU works on one step while the host prepares the next. Waiting for it after each step
    would hide whether a plan keeps that overlap, so several steps in a row are timed as one lap.
    """

    def __init__(
        self, wait: Callable[[], None] | None, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        """`wait` returns once the device is idle. It is None where a call does all its work."""
        self._wait, self._clock = wait, clock
        self.steps_per_lap = 1 if wait is None else _STEPS_PER_LAP
        self._lap: Hashable = None
        self._start, self._steps = 0.0, 0

    def start(self, lap: Hashable) -> None:
        """Goes on with the present lap if `lap` is the same, and its last call was stopped."""
        if lap != self._lap or not self._steps:
            if self._wait is not None:
                self._wait()
            self._lap, self._start, self._steps = lap, self._clock(), 0

    def stop(self, steps: int) -> float | None:
        """After a call that has made that many. The seconds of each, if the lap is over."""
        self._steps += steps
        is_short = self._clock() - self._start < _SECONDS_PER_LAP
        if self._steps < self.steps_per_lap and is_short:
            return None
        if self._wait is not None:
            self._wait()
        steps, self._steps = self._steps, 0
        return (self._clock() - self._start) / steps


def wait_for_gpus() -> None:
    """Those of this process. `sync_devices` would also ask a cluster's other workers, and fail."""
    for index in range(tf_internals.context.num_gpus()):
        with tf.device(f"GPU:{index}"):
            tf.raw_ops.SyncDevice()
