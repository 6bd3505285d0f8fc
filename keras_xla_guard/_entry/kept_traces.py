"""The few traces that a guarded `generate` keeps, and which kinds of call get one."""

from __future__ import annotations

import collections
import dataclasses
import threading
from collections.abc import Callable, Hashable
from typing import Any

from keras_xla_guard._schedule.direct_calls import EagerCalls

MOST_TRACES = 8
MOST_EAGER_KINDS = 64


@dataclasses.dataclass
class EagerKind:
    """A kind of call that has no trace."""

    calls: EagerCalls
    # Why its traced call has failed, though the eager call works.
    failure: str = ""


class KeptTraces:
    """A kind of call is one set of options with one shape of prompt.

    Whatever was used longest ago makes room. Each trace beyond the first `MOST_TRACES` takes twice
    as many eager calls of its kind as the one before, so tracing dies down whatever the calls are.
    """

    def __init__(self, layers: int) -> None:
        self._layers, self._lock = layers, threading.Lock()
        self._traces: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
        self._eager: collections.OrderedDict[Hashable, EagerKind] = collections.OrderedDict()
        self.made = 0

    def trace_of(self, kind: Hashable) -> Any:
        """None if it has none."""
        with self._lock:
            if kind in self._traces:
                self._traces.move_to_end(kind)
            return self._traces.get(kind)

    def eager_kind(self, kind: Hashable) -> EagerKind:
        with self._lock:
            if kind not in self._eager:
                self._eager[kind] = EagerKind(EagerCalls.of_generate(self._layers))
            self._eager.move_to_end(kind)
            if len(self._eager) > MOST_EAGER_KINDS:
                self._eager.popitem(last=False)
            return self._eager[kind]

    def has_room_for(self, eager: EagerKind) -> bool:
        return self.made < MOST_TRACES or eager.calls.calls >= 2 ** (self.made - MOST_TRACES + 1)

    def add(self, kind: Hashable, make: Callable[[], Any]) -> Any:
        with self._lock:
            if kind not in self._traces:
                self._traces[kind] = make()
                self._eager.pop(kind, None)
                self.made += 1
            trace = self._traces[kind]
            if len(self._traces) > MOST_TRACES:
                self._traces.popitem(last=False)
            return trace

    def note_failure(self, kind: Hashable, reason: str) -> None:
        self.eager_kind(kind).failure = reason
        with self._lock:
            self._traces.pop(kind, None)
