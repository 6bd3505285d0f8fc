"""The one walk that turns a call's arguments into the key that selects a trace."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

# Says what a trace fixes of one value that is no container. A tensor is appended to the list.
KeyOfLeaf = Callable[[Any, list[Any]], Hashable]
# Python's own values that `repr` tells all about.
LITERALS = (type(None), bool, int, float, str)


class Irregular(Exception):
    """An argument has no key, so the call takes the way that it would without the guard."""


def key_of(
    value: Any, key_of_leaf: KeyOfLeaf, tensors: list[Any], takes_any_mapping: bool = False
) -> Hashable:
    """The tensors of `value` are appended to `tensors`, in the order of `tf.nest`."""
    kind: Any = type(value)
    if kind is tuple or kind is list:
        return kind, *[key_of(each, key_of_leaf, tensors, takes_any_mapping) for each in value]
    if not (kind is dict or (takes_any_mapping and isinstance(value, Mapping))):
        return key_of_leaf(value, tensors)
    if not value:
        return (kind,)
    if not all(type(name) is str for name in value):
        raise Irregular
    items = [key_of(value[name], key_of_leaf, tensors, takes_any_mapping) for name in sorted(value)]
    return kind, *value, *items
