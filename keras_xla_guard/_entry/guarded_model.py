"""A stand-in for `keras.Model` whose instances are guarded from the start.

Calling a subclass of `keras.Model` with `(inputs, outputs)` rewrites the bases of every class
above it, and a saved file names the class. So no model ever has `XlaGuardedModel` as a base.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from keras_xla_guard._compat import keras_adapters, keras_internals
from keras_xla_guard._entry import models
from keras_xla_guard._faults import RefusedModel
from keras_xla_guard._options import Options, parse_options


def _take_options(kwargs: dict[str, Any]) -> Options:
    names = [field.name for field in dataclasses.fields(Options)]
    return parse_options({name: kwargs.pop(name) for name in names if name in kwargs})


def _refuse_keras_2_weights(model: Any) -> None:
    for layer in keras_internals.keras_2_layers_in(model):
        if layer.trainable_weights:
            raise RefusedModel(
                f"{type(model).__name__} is a Keras 3 model, which would never train its Keras 2 "
                f"layer {layer.name!r}. Subclass `tf_keras.Model` in place of `XlaGuardedModel`, "
                "and call `keras_xla_guard.guard(model)`."
            )


class _Guarded:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options = _take_options(kwargs)
        super().__init__(*args, **kwargs)
        models.guard_model(self, options).check_before_training = _refuse_keras_2_weights


class _StandIn(type):
    def __new__(
        cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any], **kw: Any
    ) -> Any:
        if not any(isinstance(base, _StandIn) for base in bases):
            return super().__new__(cls, name, bases, namespace, **kw)
        real = [(_Guarded, keras.Model) if isinstance(b, _StandIn) else (b,) for b in bases]
        return type(name, tuple(base for group in real for base in group), namespace, **kw)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        options = _take_options(kwargs)
        inputs = tf.nest.flatten(args[:1] or kwargs.get("inputs")) or [None]
        model = keras_adapters.adapter_for(inputs[0]).api.Model(*args, **kwargs)
        models.guard_model(model, options)
        return model

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _Guarded) or models.guard_of(instance) is not None

    def __subclasscheck__(cls, subclass: type) -> bool:
        return subclass is cls or issubclass(subclass, _Guarded)


class XlaGuardedModel(keras.Model, metaclass=_StandIn):
    """A drop-in for `keras.Model` that is guarded from the start.

    ```python
    model = XlaGuardedModel(inputs, outputs)

    class Ranker(XlaGuardedModel):
        def __init__(self):
            super().__init__(mode="xla")
    ```

    It takes the arguments of `keras.Model` and the options of `guard`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _Guarded.__init__(self, *args, **kwargs)
