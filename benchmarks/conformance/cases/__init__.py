"""The sweep's cases, one file for each family of ops."""

from __future__ import annotations

import importlib
import pkgutil

from benchmarks.conformance.case import Case


def families() -> dict[str, list[Case]]:
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    return {name: importlib.import_module(f"{__name__}.{name}").CASES for name in names}
