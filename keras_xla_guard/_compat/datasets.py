"""Reads the functions of a `tf.data` pipeline, by its private names."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import tensorflow as tf


def op_types_in(dataset: Any) -> set[str] | None:
    """Those of all its functions, or None if some of them cannot be seen."""
    found: set[str] = set()
    datasets = {id(dataset): dataset}
    pending = [dataset]
    try:
        for each in pending:
            specs = tf.nest.flatten(each.element_spec)
            if any(isinstance(spec, tf.data.DatasetSpec) for spec in specs):
                return None
            for wrapper in each._functions():
                found.update(_op_types(wrapper.function.graph))
            pending += [
                datasets.setdefault(id(other), other)
                for other in each._inputs()
                if id(other) not in datasets
            ]
    except AttributeError:
        return None
    return found


def _op_types(graph: Any) -> Iterator[str]:
    yield from (op.type for op in graph.get_operations())
    for function in graph._functions.values():
        yield from (node.op for node in function.cached_definition.node_def)
