"""What differs between Keras 3 and Keras 2 (`tf_keras`), which only the user ever imports."""

from __future__ import annotations

import sys
from typing import Any

import keras
import tensorflow as tf

KERAS_2 = "tf_keras"


class Keras3:
    package = "keras"
    trainer_file = "keras/src/backend/tensorflow/trainer.py"
    # Keras 3 reads `jit_compile` as it makes a step function, and Keras 2 as it traces one.
    reads_jit_compile_late = False

    @property
    def api(self) -> Any:
        return sys.modules[self.package]

    def backend(self) -> str:
        return keras.backend.backend()

    def is_compiled(self, model: Any) -> bool:
        return model.compiled

    def steps_per_execution(self, model: Any) -> int:
        return getattr(model, "steps_per_execution", 1) or 1

    def spec_of(self, symbolic: Any) -> tf.TypeSpec:
        if getattr(symbolic, "ragged", False):
            return tf.RaggedTensorSpec(symbolic.shape, symbolic.dtype)
        if symbolic.sparse:
            return tf.SparseTensorSpec(symbolic.shape, symbolic.dtype)
        return tf.TensorSpec(symbolic.shape, symbolic.dtype, symbolic.name)


class Keras2(Keras3):
    package = KERAS_2
    trainer_file = "tf_keras/src/engine/training.py"
    reads_jit_compile_late = True

    def backend(self) -> str:
        return "tensorflow"

    def is_compiled(self, model: Any) -> bool:
        return model._is_compiled

    def steps_per_execution(self, model: Any) -> int:
        steps = model._steps_per_execution
        return 1 if steps is None else int(steps.numpy())

    def spec_of(self, symbolic: Any) -> tf.TypeSpec:
        spec = symbolic.type_spec
        if isinstance(spec, tf.TensorSpec):
            return tf.TensorSpec.from_spec(spec, symbolic.name)
        return spec


ADAPTERS = (Keras3(), Keras2())


def in_use() -> list[Keras3]:
    return [each for each in ADAPTERS if each.package in sys.modules]


def adapter_for(thing: Any) -> Keras3:
    """For a model, a layer or a symbolic tensor."""
    return ADAPTERS[is_of_keras_2(thing)]


def is_of_keras_2(thing: Any) -> bool:
    return any(each.__module__.partition(".")[0] == KERAS_2 for each in type(thing).__mro__)


def layer_types() -> tuple[type, ...]:
    return tuple(each.api.layers.Layer for each in in_use())


class Callback(keras.callbacks.Callback):
    """One without batch hooks, which both versions of Keras take."""

    # Otherwise Keras 2 would wait for each step's logs.
    _supports_tf_logs = True

    def _implements_train_batch_hooks(self) -> bool:
        return False

    _implements_test_batch_hooks = _implements_predict_batch_hooks = _implements_train_batch_hooks
