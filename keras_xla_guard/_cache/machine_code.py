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
from keras_xla_guard._cache.files import read_checked, write_checked
from keras_xla_guard._faults import let_through

_FLAGS, _FLAG = "TF_XLA_FLAGS", "--tf_xla_persistent_cache_directory"
# A stored file is the SHA-256 of TensorFlow's own file, and then that file.
_FORMAT = "code-1"
_IN_MEMORY = "ram://keras_xla_guard"

Result = TypeVar("Result")


def has_own_cache() -> bool:
    return _FLAG in _users_flags()


def _users_flags() -> str:
    """The variable holds either the flags, or the name of a file that does."""
    flags = os.environ.get(_FLAGS, "").strip()
    is_a_file = flags and not flags.startswith("--")
    return pathlib.Path(flags).read_text(encoding="utf-8") if is_a_file else flags


class MachineCode:
    def __init__(self, folder: pathlib.Path) -> None:
        """TensorFlow reads the flag that this sets when it first looks for devices."""
        self.folder, self._lock = folder, threading.Lock()
        # Sentences for the user.
        self.problems: list[str] = []
        self._users_setting = os.environ.get(_FLAGS)
        self._setting = os.environ[_FLAGS] = f"{_users_flags()} {_FLAG}={_IN_MEMORY}".strip()

    def compile(self, name: str, compiler: str, run: Callable[[], Result]) -> Result:
        """`run` compiles the function whose hash is `name`, with the release `compiler`."""
        with self._lock:
            self._restore_the_variable()
            stored, files = self.folder / _FORMAT / _machine(compiler) / name, _files()
            _empty(files)
            loaded = self._load(stored, files)
            try:
                result = run()
            except Exception as error:
                let_through(error)
                if not loaded:
                    raise
                _empty(files)
                result, loaded = run(), set()
                self.problems.append(f"Some machine code in {self.folder} does not run here.")
            self._save(_names(files) - loaded, stored, files)
            _empty(files)
            return result

    def _restore_the_variable(self) -> None:
        """TensorFlow has read it by now, and a child process must not inherit the guard's flag."""
        if os.environ.get(_FLAGS) == self._setting:
            del os.environ[_FLAGS]
            os.environ.update({_FLAGS: self._users_setting} if self._users_setting else {})

    def _load(self, stored: pathlib.Path, files: Any) -> set[str]:
        try:
            for path in stored.glob("*.pb"):
                if (code := read_checked(path)) is None:
                    self.problems.append(f"Some machine code in {self.folder} is damaged.")
                else:
                    with files.GFile(f"{_IN_MEMORY}/{path.name}", "wb") as file:
                        file.write(code)
        except OSError as error:
            self.problems.append(f"{self.folder} could not be read ({error.strerror}).")
        return _names(files)

    def _save(self, made: set[str], stored: pathlib.Path, files: Any) -> None:
        try:
            for name in made:
                with files.GFile(f"{_IN_MEMORY}/{name}", "rb") as file:
                    write_checked(stored / name, file.read())
        except OSError as error:
            self.problems.append(f"{self.folder} could not be written ({error.strerror}).")


def _files() -> Any:
    """`enable_cache` may be called before TensorFlow is imported."""
    return importlib.import_module("tensorflow").io.gfile


def _names(files: Any) -> set[str]:
    return {path.rpartition("/")[2] for path in files.glob(f"{_IN_MEMORY}/*.pb")}


def _empty(files: Any) -> None:
    for name in _names(files):
        files.remove(f"{_IN_MEMORY}/{name}")


def _machine(compiler: str) -> str:
    gpus = []
    for path in sorted(glob.glob("/proc/driver/nvidia/gpus/*/information")):
        with contextlib.suppress(OSError), open(path, encoding="utf-8") as lines:
            gpus += [line for line in lines if line.startswith("Model")]
    facts = [compiler, host.processor(), sorted(set(gpus)), os.environ.get("XLA_FLAGS", "")]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
