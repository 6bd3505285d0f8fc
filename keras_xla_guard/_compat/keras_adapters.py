"""What differs between Keras 3 and Keras 2 (`tf_keras`), which only the user ever imports."""

from __future__ import annotations

import sys
from typing import Any

import keras
import tensorflow as tf

KERAS_2 = "tf_keras"
# That release changed how a step gets its batch, and how arrays are shuffled.
IS_KERAS_3_16_OR_LATER = tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 16)


class Keras3:
    package = "keras"
    trainer_file = "keras/src/backend/tensorflow/trainer.py"
    # Keras 3 reads `jit_compile` as it makes a step function, and Keras 2 as it traces one.
    reads_jit_compile_late = False
    # A loop's local variable for the object that counts its batches, and that object's dataset.
    data_variable, dataset_attribute = "epoch_iterator", "_distributed_dataset"

    @property
    def api(self) -> Any:
        return sys.modules[self.package]

    def backend(self) -> str:
        return keras.backend.backend()

    def is_compiled(self, model: Any) -> bool:
        return model.compiled

    def steps_per_execution(self, model: Any) -> int:
        return getattr(model, "steps_per_execution", 1) or 1

    def batch_count(self, data: Any) -> int | None:
        """How many batches an epoch has, if that is known."""
        count = data.num_batches
        return int(count) if count is not None and count > 0 else None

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
    data_variable, dataset_attribute = "data_handler", "_dataset"

    def backend(self) -> str:
        return "tensorflow"

    def is_compiled(self, model: Any) -> bool:
        return model._is_compiled

    def steps_per_execution(self, model: Any) -> int:
        steps = model._steps_per_execution
        return 1 if steps is None else int(steps.numpy())

    def batch_count(self, data: Any) -> int | None:
        return None if data.inferred_steps is None else int(data.inferred_steps)

    def spec_of(self, symbolic: Any) -> tf.TypeSpec:
        spec = symbolic.type_spec
        if isinstance(spec, tf.TensorSpec):
            return tf.TensorSpec.from_spec(spec, symbolic.name)
        return spec


_KERAS_3, _KERAS_2 = ADAPTERS = Keras3(), Keras2()


def in_use() -> list[Keras3]:
    return [each for each in ADAPTERS if each.package in sys.modules]


def adapter_for(thing: Any) -> Keras3:
    """For a model, a layer or a symbolic tensor."""
    return _KERAS_2 if is_of_keras_2(thing) else _KERAS_3


def is_of_keras_2(thing: Any) -> bool:
    return any(each.__module__.partition(".")[0] == KERAS_2 for each in type(thing).__mro__)


def layer_types() -> tuple[type, ...]:
    return tuple(each.api.layers.Layer for each in in_use())
