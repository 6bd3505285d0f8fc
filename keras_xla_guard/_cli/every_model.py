"""Guards each Keras model of the process, when it first trains, evaluates or predicts."""

from __future__ import annotations

import functools
import importlib.abc
import importlib.util
import sys
import weakref
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_METHODS = ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")


class EveryModel(importlib.abc.MetaPathFinder):
    """Waits for the script to import Keras, since it may first set variables that Keras reads."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._is_finding = False
        self.has_seen_one = False

    def install(self) -> None:
        if "keras" in sys.modules:
            self._patch(sys.modules["keras"])
        else:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "keras" or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    self._patch(module)

            loader.exec_module = execute_and_patch
        return spec

    def _patch(self, keras: Any) -> None:
        for name in _METHODS:
            setattr(keras.Model, name, self._guarding(getattr(keras.Model, name)))

    def _guarding(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def guarded(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            # Only once, so that the script's own `guard` and `unguard` have the last word.
            if id(model) not in self._seen:
                from keras_xla_guard._entry import api, models

                self._seen[id(model)], self.has_seen_one = model, True
                if models.guard_of(model) is None:
                    api.guard(model, **self._options)
            return method(model, *args, **kwargs)

        return guarded
