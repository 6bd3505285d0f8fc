"""The specs of an exported function's inputs: which sizes are open, and examples that fit."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from keras_xla_guard._explain.batches import made_up

# What an open size is in the example that is made up for a spec.
MADE_UP_SIZE = 32
GIVE_AN_EXAMPLE = "Give an example too, as in `export(target, folder, x, input_signature=[spec])`."


def is_spec(value: Any) -> bool:
    return isinstance(value, tf.TypeSpec)


def holds_a_spec(value: Any) -> bool:
    return any(map(is_spec, tf.nest.flatten(value)))


def around_specs(convert: Callable[[Any], Any], value: Any) -> Any:
    """Converts the examples in a nest, and leaves its specs in their places."""
    if is_spec(value):
        return value
    if not holds_a_spec(value):
        return convert(value)
    if isinstance(value, Mapping):
        return {key: around_specs(convert, each) for key, each in value.items()}
    parts = [around_specs(convert, each) for each in value]
    return type(value)(parts) if type(value) in (list, tuple) else type(value)(*parts)


def checked_signature(signature: Any) -> tuple[Any, ...]:
    if not isinstance(signature, list | tuple) or not all(map(is_spec, tf.nest.flatten(signature))):
        raise TypeError(
            "`input_signature` takes a list with a `tf.TensorSpec`, or a nest of them, for each "
            f"input. Received: {signature!r:.200}"
        )
    return tuple(signature)


def fitted(spec: Any, declared: Any) -> Any:
    """The caller's `spec` for an input that the target declares too, under that input's name."""
    if spec.dtype != declared.dtype or not spec.shape[1:].is_compatible_with(declared.shape[1:]):
        raise ValueError(f"{spec} does not fit the target, which takes {declared}.")
    if isinstance(spec, tf.TensorSpec) and isinstance(declared, tf.TensorSpec):
        return tf.TensorSpec(spec.shape, spec.dtype, spec.name or declared.name)
    return spec


def example_for(given: Any, declared: Any = None, *, rows: int | None) -> Any:
    """`given` itself, unless it is a spec. An open size is the target's, if that declares one."""
    if not is_spec(given):
        return given
    if not isinstance(given, tf.TensorSpec) or given.shape.rank is None:
        raise ValueError(
            f"An example can be made up only for a `tf.TensorSpec` of known rank, not for {given}. "
            f"{GIVE_AN_EXAMPLE}"
        )
    shape = given.shape.as_list()
    if shape and shape[0] is None:
        shape[0] = rows
    if declared is not None and declared.shape.rank == len(shape):
        sizes = zip(shape, declared.shape, strict=True)
        shape = [own if size is None else size for size, own in sizes]
    shape = [MADE_UP_SIZE if size is None else size for size in shape]
    if not (given.dtype.is_numeric or given.dtype in (tf.bool, tf.string)):
        raise ValueError(f"No example can be made up for {given}. {GIVE_AN_EXAMPLE}")
    return made_up(shape, given.dtype)


def opened(spec: Any, axes: slice = slice(1)) -> Any:
    """With the first axis open, and any others among `axes`."""
    if not spec.shape.rank:
        return spec
    shape = spec.shape.as_list()
    shape[axes] = [None] * len(shape[axes])
    shape[0] = None
    if isinstance(spec, tf.RaggedTensorSpec):
        return tf.RaggedTensorSpec(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    if isinstance(spec, tf.SparseTensorSpec):
        return tf.SparseTensorSpec(shape, spec.dtype)
    return tf.TensorSpec(shape, spec.dtype, spec.name)
