"""`enable_cache`, which may be called before TensorFlow is imported."""

from __future__ import annotations

import os

from keras_xla_guard._cache.machine_code import MachineCode, has_own_cache
from keras_xla_guard._cache.store import Store
from keras_xla_guard._compat.start_up import has_read_xla_flags
from keras_xla_guard._report import log
from keras_xla_guard._report.text import PREFIX

_plans: str | None = None
_machine_code: MachineCode | None = None


def enable_cache(folder: str | os.PathLike[str]) -> None:
    """Keep plans and XLA's machine code in `folder`, so that the next run starts in XLA at once.

    ```python
    import keras_xla_guard
    keras_xla_guard.enable_cache("~/.cache/keras_xla_guard")  # Before any model or tensor is made.
    ```

    The folder holds code that the process will run, so only people you trust may write to it.
    """
    global _plans, _machine_code
    _plans = as_folder(folder, "folder")
    if _machine_code is not None:
        _machine_code.store = Store(_plans)
    elif has_read_xla_flags():
        log.emit(
            f"{PREFIX}enable_cache came too late to keep machine code, and keeps only plans. Move "
            "it above the first line that makes a tensor or a model, or asks TensorFlow for its "
            "devices. In a notebook, restart the kernel. [cache-unusable]",
            is_warning=True,
        )
    elif has_own_cache():
        log.emit(
            f"{PREFIX}TF_XLA_FLAGS names a folder for machine code already, so enable_cache keeps "
            "only plans. [cache-unusable]",
            is_warning=True,
        )
    else:
        _machine_code = MachineCode(Store(_plans))


def as_folder(value: object, argument: str) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise TypeError(f"`{argument}` must be a folder's path. Received: {value!r}")
    if "://" in os.fsdecode(value):
        raise ValueError(f"`{argument}` must be a local folder. Received: {value!r}")
    return os.path.abspath(os.path.expanduser(os.fsdecode(value)))


def plans_folder() -> str | None:
    return _plans


def machine_code() -> MachineCode | None:
    return _machine_code
