"""Turns what `fit` takes into one batch, as a model's step gets it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xla_guard._compat import keras_adapters


def one_batch(model: Any, examples: tuple[Any, ...]) -> tuple[Any, ...]:
    """`(x,)`, `(x, y)` or `(x, y, sample_weight)`, after any preprocessor of the model's."""
    if len(examples) == 1 and _holds_batches(examples[0]):
        examples = _parts(_first_of(examples[0]))
    floatx = keras_adapters.adapter_for(model).api.backend.floatx()
    examples = tuple(as_tensors(each, floatx) for each in examples)
    if getattr(model, "preprocessor", None) is not None and hasattr(model, "preprocess_samples"):
        examples = tuple(as_tensors(e, floatx) for e in _parts(model.preprocess_samples(*examples)))
    return examples


def _parts(batch: Any) -> tuple[Any, ...]:
    return batch if isinstance(batch, tuple) else (batch,)


def _holds_batches(value: Any) -> bool:
    """A dataset, a `PyDataset`, a data loader or a generator."""
    is_one_batch = _is_a_tensor(value) or tf.nest.is_nested(value) or np.isscalar(value)
    return not is_one_batch and (hasattr(value, "__iter__") or hasattr(value, "__getitem__"))


def _first_of(batches: Any) -> Any:
    if isinstance(batches, Iterator):
        raise TypeError(
            "`explain` never reads from a dataset's iterator, which would lose that batch. Pass "
            f"one, as in `explain(model, *next(iterator))`. Received: {batches!r:.200}"
        )
    for batch in batches:
        return tuple(batch) if isinstance(batch, list) else batch
    raise ValueError(f"This dataset holds no batch: {batches!r:.200}")


def _is_a_tensor(value: Any) -> bool:
    return isinstance(value, tf.SparseTensor | tf.RaggedTensor) or hasattr(value, "__array__")


def as_tensors(value: Any, floatx: str | None = None) -> Any:
    """A list of texts or of numbers is one tensor. With `floatx`, float64 is cast as Keras does."""
    if value is None or isinstance(value, tf.SparseTensor | tf.RaggedTensor):
        return value
    if isinstance(value, Mapping):
        return {name: as_tensors(each, floatx) for name, each in value.items()}
    if isinstance(value, list | tuple) and not (isinstance(value, list) and _is_literal(value)):
        parts = [as_tensors(each, floatx) for each in value]
        return type(value)(parts) if type(value) in (list, tuple) else type(value)(*parts)
    if not (_is_a_tensor(value) or isinstance(value, list) or np.isscalar(value)):
        raise TypeError(f"An input must be an array, a tensor or a list. Received: {value!r:.200}")
    tensor = tf.convert_to_tensor(value if tf.is_tensor(value) else np.asarray(value))
    return tf.cast(tensor, floatx) if floatx and tensor.dtype == tf.float64 else tensor


def _is_literal(value: Any) -> bool:
    return all(map(_is_literal, value)) if isinstance(value, list) else np.isscalar(value)


def made_up(shape: list[int], dtype: tf.DType) -> tf.Tensor:
    if dtype == tf.string:
        # A number is also a word, so it suits both parsers and tokenizers.
        return tf.fill(tf.constant(shape, tf.int64), "1")
    draws = np.random.default_rng(0).random(shape)
    # 0 and 1 are valid ids for nearly any embedding.
    return tf.cast(draws if dtype.is_floating else draws > 0.25, dtype)
