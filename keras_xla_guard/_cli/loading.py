"""Loads a saved model, and reads what inputs it takes."""

from __future__ import annotations

import dataclasses
import importlib.util
import json
import re
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_xla_guard._cli import model_files
from keras_xla_guard._cli.examples import Input
from keras_xla_guard._cli.refusal import Refusal, reason
from keras_xla_guard._compat import keras_internals
from keras_xla_guard._compat.keras_adapters import KERAS_2

_UNKNOWN = re.compile(
    r"(?:Could not locate (?:class|function)|Unknown \w+(?: \w+)?:|Could not deserialize class) "
    r"'([^']{1,100})'"
)


@dataclasses.dataclass(frozen=True)
class Loaded:
    target: Any
    # Empty if the file does not say.
    inputs: list[Input]
    # From one tensor for each input to the target's arguments.
    arguments: Callable[[list[Any]], list[Any]]


def load(path: str, kind: str, signature: str | None, safe_mode: bool) -> Loaded:
    try:
        if kind == model_files.SAVED_MODEL:
            return _saved_model(path, signature)
        if kind == model_files.HDF5:
            _check_hdf5(path, safe_mode)
        return _keras_model(_load_with_keras(path, kind, safe_mode))
    except Refusal:
        raise
    except Exception as error:
        raise _refusal(path, error) from None


def _refusal(path: str, error: Exception) -> Refusal:
    unknown = _UNKNOWN.findall(str(error))
    if unknown:
        return Refusal(
            f"{path} uses {unknown[-1]}, a custom layer or object whose code is not in the file. "
            "Load the model in Python, and pass it to keras_xla_guard.explain."
        )
    if "safe_mode" in str(error) or "enable_unsafe_deserialization" in str(error):
        return _holds_code(path)
    return Refusal(f"{path} is damaged, or cannot be loaded by this version: {reason(error)}")


def _holds_code(path: str) -> Refusal:
    return Refusal(
        f"{path} holds Python code, such as a Lambda layer, which safe mode does not load. "
        "If you trust the file, add --no-safe-mode."
    )


def _check_hdf5(path: str, safe_mode: bool) -> None:
    import h5py

    with h5py.File(path, "r") as file:
        config = file.attrs.get("model_config")
    if config is None:
        raise Refusal(f"{path} holds no model, at most its weights. Save one with model.save.")

    def check(entry: dict[str, Any]) -> dict[str, Any]:
        if entry.get("class_name") in ("Lambda", "__lambda__"):
            raise _holds_code(path)
        return entry

    # Older releases of Keras ignore safe mode for this format.
    if safe_mode:
        json.loads(config, object_hook=check)


def _load_with_keras(path: str, kind: str, safe_mode: bool) -> Any:
    # Losses and metrics play no part in predicting, so custom ones need not be known.
    options = {"compile": False, "safe_mode": safe_mode}
    if not model_files.is_of_keras_2(path, kind):
        return keras.saving.load_model(path, **options)
    if importlib.util.find_spec(KERAS_2):
        return importlib.import_module(KERAS_2).saving.load_model(path, **options)
    try:
        return keras.saving.load_model(path, **options)
    except Exception:
        raise Refusal(
            f"{path} is a Keras 2 model, which Keras 3 cannot load. Install `tf_keras`, in the "
            "version of your TensorFlow."
        ) from None


def _keras_model(model: Any) -> Loaded:
    structure = keras_internals.declared_inputs(model)
    if structure is None and (shape := (model.get_build_config() or {}).get("input_shape")):
        structure = _from_shapes(shape, "input")
    if structure is None:
        return Loaded(model, [], lambda values: [values[0] if len(values) == 1 else values])
    specs, symbolic = tf.nest.flatten(structure), keras_internals.symbolic_inputs(model)
    names = [each.name for each in (specs if symbolic is None else tf.nest.flatten(symbolic))]
    inputs = [
        Input(
            name,
            tuple(spec.shape),
            spec.dtype,
            is_sparse=isinstance(spec, tf.SparseTensorSpec),
            is_ragged=isinstance(spec, tf.RaggedTensorSpec),
        )
        for name, spec in zip(names, specs, strict=True)
    ]
    return Loaded(model, inputs, lambda values: [tf.nest.pack_sequence_as(structure, values)])


def _from_shapes(shape: Any, name: str) -> Any:
    """A subclassed model keeps only the shapes that it was built with."""
    if isinstance(shape, dict):
        return {key: _from_shapes(each, key) for key, each in shape.items()}
    if any(isinstance(each, list | tuple | dict) for each in shape):
        return [_from_shapes(each, f"{name}_{n}") for n, each in enumerate(shape)]
    return tf.TensorSpec(shape, name=name)


def _saved_model(path: str, name: str | None) -> Loaded:
    saved = tf.saved_model.load(path)
    names = sorted(saved.signatures)
    if not names:
        raise Refusal(
            f"{path} has no signature. Load it in Python, and pass one of its functions to "
            "keras_xla_guard.explain."
        )
    name = name or (names[0] if len(names) == 1 else "serving_default")
    if name not in names:
        raise Refusal(
            f'{path} has no signature "{name}". Choose a --signature from: {", ".join(names)}.'
        )
    specs = dict(sorted(saved.signatures[name].structured_input_signature[1].items()))

    # It refers to `saved`, without which the variables would be freed.
    def call(*values: Any) -> Any:
        return saved.signatures[name](**dict(zip(specs, values, strict=True)))

    call.__name__ = call.__qualname__ = name
    inputs = [
        Input(key, None if spec.shape.rank is None else tuple(spec.shape), spec.dtype)
        for key, spec in specs.items()
    ]
    return Loaded(call, inputs, list)
