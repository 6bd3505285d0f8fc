"""What earlier models and processes have learned of one trace, and what this one adds."""

from __future__ import annotations

from keras_xla_guard._choose import memory, store
from keras_xla_guard._choose.memory import Entry
from keras_xla_guard._report.findings import Finding


class Recall:
    def __init__(self, key: str, folder: str | None) -> None:
        self._key, self._folder = key, folder
        self.findings: list[Finding] = []
        self._on_disk = self._load()
        self.is_from_disk = self._on_disk is not None
        self.entry = self._on_disk or memory.recall(key) or Entry()

    def _load(self) -> Entry | None:
        try:
            return store.load(self._key, self._folder) if self._folder else None
        except store.UnusableCache as problem:
            self.findings.append(Finding("cache-unusable", detail=str(problem)))
            return None

    def keep(self, entry: Entry) -> None:
        self.entry = entry
        memory.remember(self._key, entry)
        if self._folder and entry != self._on_disk:
            self._on_disk = entry
            try:
                store.save(self._key, entry, self._folder)
            except store.UnusableCache as problem:
                self.findings.append(Finding("cache-unusable", detail=str(problem)))
