"""Guards each Keras model of the process, and each function that the script gives to XLA."""

from __future__ import annotations

import functools
import traceback
import weakref
from collections.abc import Callable
from typing import Any

from wrapt import register_post_import_hook

from keras_xla_guard._graph.user_code import is_users

_METHODS = ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")


class Takeover:
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._seen: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.has_seen_one = False

    def install(self) -> None:
        """It waits for each import, since the script may first set variables that those read."""
        for name in ("keras", "tf_keras"):
            register_post_import_hook(self._patch_keras, name)
        register_post_import_hook(self._patch_keras_hub, "keras_hub")
        register_post_import_hook(self._patch_tensorflow, "tensorflow")

    def _patch_keras(self, keras: Any) -> None:
        self._patch_methods(keras.Model, *_METHODS)

    def _patch_keras_hub(self, hub: Any) -> None:
        self._patch_methods(hub.models.CausalLM, "generate")

    def _patch_methods(self, kind: type, *names: str) -> None:
        for name in names:
            setattr(kind, name, self._guarding_its_model(getattr(kind, name)))

    def _guarding_its_model(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def guarded(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            # Only once, so that the script's own `guard` and `unguard` have the last word.
            if id(model) not in self._seen:
                from keras_xla_guard._entry import api, models

                self._seen[id(model)], self.has_seen_one = model, True
                if models.guard_of(model) is None:
                    api.guard(model, **self._options)
                    if getattr(type(model), method.__name__) is guarded:
                        # The model may now have a method of its own, which brings the guard's loop.
                        return getattr(model, method.__name__)(*args, **kwargs)
            return method(model, *args, **kwargs)

        guarded.only_guards = True  # type: ignore[attr-defined]
        return guarded

    def _patch_tensorflow(self, tf: Any) -> None:
        original = tf.function

        @functools.wraps(original)
        def function(*args: Any, **kwargs: Any) -> Any:
            made = original(*args, **kwargs)
            asks_for_xla = kwargs.get("jit_compile") or kwargs.get("experimental_compile")
            if not asks_for_xla or not is_users(traceback.extract_stack(limit=2)[0].filename):
                return made
            if isinstance(made, tf.types.experimental.Callable):
                return self._guard(made)
            return lambda decorated: self._guard(made(decorated))

        for module in (tf, tf.compat.v1, tf.compat.v2):
            module.function = function

    def _guard(self, function: Any) -> Any:
        from keras_xla_guard._entry import api

        self.has_seen_one = True
        return api.guard(function, **self._options)
