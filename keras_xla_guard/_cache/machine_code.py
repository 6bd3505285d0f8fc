"""Keeps XLA's machine code between processes, through TensorFlow's persistent cache.

TensorFlow fails a compilation if its folder is damaged or cannot be written, and may crash on a
file that another process is still writing. That would befall unguarded functions too. So it gets
a folder in memory. Files come in from the user's folder only if their checksum holds, and go back
out atomically.
"""

from __future__ import annotations

import contextlib
import glob
import hashlib
import importlib
import os
import pathlib
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from keras_xla_guard import _host as host
from keras_xla_guard._cache.store import Store
from keras_xla_guard._faults import let_through

_FLAGS, _FLAG = "TF_XLA_FLAGS", "--tf_xla_persistent_cache_directory"
# A stored file is the SHA-256 of TensorFlow's own file, and then that file.
_FORMAT = "code-1"
_CHECKSUM_BYTES = 32
_IN_MEMORY = "ram://keras_xla_guard"

Result = TypeVar("Result")


def has_own_cache() -> bool:
    return _FLAG in _users_flags()


def _users_flags() -> str:
    """The variable holds either the flags, or the name of a file that does."""
    flags = os.environ.get(_FLAGS, "").strip()
    if flags and not flags.startswith("--"):
        return pathlib.Path(flags).read_text(encoding="utf-8")
    return flags


class MachineCode:
    def __init__(self, store: Store) -> None:
        """TensorFlow reads the flag that this sets when it first looks for devices."""
        self.store, self._lock = store, threading.Lock()
        self._users_setting = os.environ.get(_FLAGS)
        self._setting = os.environ[_FLAGS] = f"{_users_flags()} {_FLAG}={_IN_MEMORY}".strip()

    def compile(self, name: str, compiler: str, run: Callable[[], Result]) -> Result:
        """`run` compiles the function whose hash is `name`, with the release `compiler`."""
        with self._lock:
            self._restore_users_flags()
            subfolder = f"{_FORMAT}/{_machine(compiler)}/{name}"
            _clear_memory()
            self._load(subfolder)
            loaded = _names_in_memory()
            try:
                result = run()
            except Exception as error:
                let_through(error)
                if not loaded:
                    raise
                # The stored code may be at fault, so XLA gets a second try without it.
                _clear_memory()
                result, loaded = run(), set()
                problem = f"Some machine code in {self.store.folder} does not run here."
                self.store.problems.append(problem)
            self._save(subfolder, _names_in_memory() - loaded)
            _clear_memory()
            return result

    def _restore_users_flags(self) -> None:
        """TensorFlow has read them by now, and a child process must not inherit the guard's."""
        if os.environ.get(_FLAGS) != self._setting:
            return
        if self._users_setting:
            os.environ[_FLAGS] = self._users_setting
        else:
            del os.environ[_FLAGS]

    def _load(self, subfolder: str) -> None:
        for name in self.store.find(f"{subfolder}/*.pb"):
            if (code := self.store.read(name, _checked)) is not None:
                with _gfile().GFile(f"{_IN_MEMORY}/{os.path.basename(name)}", "wb") as file:
                    file.write(code)

    def _save(self, subfolder: str, names: set[str]) -> None:
        for name in names:
            with _gfile().GFile(f"{_IN_MEMORY}/{name}", "rb") as file:
                code = file.read()
            self.store.write(f"{subfolder}/{name}", hashlib.sha256(code).digest() + code)


def _checked(stored: bytes) -> bytes:
    checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    if hashlib.sha256(code).digest() != checksum:
        raise ValueError("it is damaged")
    return code


def _gfile() -> Any:
    """`enable_cache` may be called before TensorFlow is imported."""
    return importlib.import_module("tensorflow").io.gfile


def _names_in_memory() -> set[str]:
    return {path.rpartition("/")[2] for path in _gfile().glob(f"{_IN_MEMORY}/*.pb")}


def _clear_memory() -> None:
    for name in _names_in_memory():
        _gfile().remove(f"{_IN_MEMORY}/{name}")


def _machine(compiler: str) -> str:
    """A hash of what machine code depends on, besides the function that was compiled."""
    gpus = []
    for path in sorted(glob.glob("/proc/driver/nvidia/gpus/*/information")):
        with contextlib.suppress(OSError), open(path, encoding="utf-8") as lines:
            gpus += [line for line in lines if line.startswith("Model")]
    facts = [compiler, host.processor(), sorted(set(gpus)), os.environ.get("XLA_FLAGS", "")]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
