"""What earlier models and processes have learned of one trace, and what this one adds."""

from __future__ import annotations

import threading
from collections.abc import Callable

from keras_xla_guard._cache.folder import machine_code
from keras_xla_guard._choose import memory, store
from keras_xla_guard._choose.memory import Entry
from keras_xla_guard._report.findings import Finding


class Recall:
    def __init__(self, key: str, architecture: str, folder: str | None) -> None:
        self._key, self._architecture, self._folder = key, architecture, folder
        self._lock = threading.Lock()
        self._problems: list[str] = []
        self._on_disk = self._load()
        self.is_from_disk = self._on_disk is not None
        self.entry = memory.recall(key) or self._on_disk or Entry()

    @property
    def findings(self) -> list[Finding]:
        cache = machine_code()
        problems = [*self._problems, *(cache.problems if cache else ())]
        # One cause, such as a folder that cannot be written, shows in several places.
        return [Finding("cache-unusable", detail=problem) for problem in problems[:1]]

    def _load(self) -> Entry | None:
        try:
            return store.load(self._key, self._folder) if self._folder else None
        except store.UnusableCache as problem:
            self._problems.append(str(problem))
            return None

    def update(self, change: Callable[[Entry], Entry]) -> None:
        """Any thread may call this, so that work that outlasts its job is not lost."""
        with self._lock:
            self.entry = change(self.entry)
            memory.remember(self._key, self._architecture, self.entry)
            if self._folder and self.entry != (self._on_disk or Entry()):
                self._on_disk = self.entry
                try:
                    store.save(self._key, self.entry, self._folder)
                except store.UnusableCache as problem:
                    self._problems.append(str(problem))
