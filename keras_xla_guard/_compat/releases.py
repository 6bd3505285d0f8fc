"""The releases of TensorFlow and Keras that the tests have passed on, patch number included.

Any other release may have moved a private name or changed what stands behind it, so the guard takes
no shortcut through Keras there. `make add-release` tests one more, and adds it to the list.
"""

from __future__ import annotations

import functools
import importlib
import importlib.resources

_LIST = importlib.resources.files("keras_xla_guard._compat") / "tested_releases.txt"


@functools.cache
def untested(keras_package: str) -> str:
    """Names what is installed and not listed, of TensorFlow and of "keras" or "tf_keras".

    Returns "" if both are listed.
    """
    tested = _LIST.read_text(encoding="utf-8").splitlines()
    installed = (
        f"{package} {importlib.import_module(package).__version__}"
        for package in ("tensorflow", keras_package)
    )
    return " and ".join(each for each in installed if each not in tested)
