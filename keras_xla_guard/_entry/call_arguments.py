"""Takes the tensors out of a direct call's arguments, and says what else selects its trace."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xla_guard._call_keys import LITERALS, Irregular
from keras_xla_guard._compat import keras_calls, tf_internals

# One shape for each tensor of a call. An open one has None for the sizes that change.
Shapes = tuple[tuple[int | None, ...], ...]
# Stands for a tensor, so that a trace does not keep its first batch.
PLACEHOLDER = object()


def key_of_leaf(value: Any, tensors: list[tf.Tensor]) -> Hashable:
    """Of a tensor only the type and the rank count, since a trace may leave its sizes open."""
    kind: Any = type(value)
    if kind in LITERALS:
        return repr(value)
    if not _is_a_tensor(value) or keras_calls.has_attachments(value):
        raise Irregular
    tensor = tf.constant(value) if kind is np.ndarray else value
    tensors.append(tensor)
    return kind, tensor.dtype, len(tf_internals.shape_tuple(tensor))


def replaced(value: Any, new: Callable[[], Any]) -> Any:
    """With `new()` for each tensor, in the order of `key_of`."""
    if type(value) in (tuple, list):
        return type(value)([replaced(each, new) for each in value])
    if isinstance(value, Mapping):
        items = {name: replaced(value[name], new) for name in sorted(value)}
        return type(value)({name: items[name] for name in value})  # type: ignore[call-arg]
    return new() if value is PLACEHOLDER or _is_a_tensor(value) else value


def _is_a_tensor(value: Any) -> bool:
    is_an_array = type(value) is np.ndarray and value.dtype.kind in "biuf"
    return is_an_array or isinstance(value, tf.Tensor)


def opened(seen: Collection[Shapes]) -> Shapes:
    """The shapes that all those calls fit: None for each size in which they differ."""
    return tuple(
        tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True))
        for shapes in zip(*seen, strict=True)
    )


def fits(shapes: Shapes, open_shapes: Shapes) -> bool:
    return shapes == open_shapes or opened([shapes, open_shapes]) == open_shapes


@functools.lru_cache(maxsize=256)
def fixed_sizes(shapes: Shapes, declared: Shapes) -> Shapes:
    """`shapes`, with None wherever the model's own inputs, which come first, have one."""
    if len(shapes) < len(declared) or any(map(lambda a, b: len(a) != len(b), shapes, declared)):
        return shapes
    own = (
        tuple(None if wanted is None else size for size, wanted in zip(*pair, strict=True))
        for pair in zip(shapes, declared, strict=False)
    )
    return *own, *shapes[len(declared) :]
