"""Finds the `tf.data` pipelines that are running. TensorFlow keeps no list of them."""

from __future__ import annotations

import gc
from typing import Any

import tensorflow as tf


def running_datasets() -> list[Any]:
    """The dataset of each iterator that is alive, or None for one that does not tell."""
    kinds = [tf.data.Iterator]
    for kind in kinds:
        kinds += kind.__subclasses__()
    # An object refers to its class.
    iterators = [vars(each) for each in gc.get_referrers(*kinds) if type(each) in kinds]
    # Those that stand for an argument in a trace have no pipeline behind them.
    return [
        each.get("_dataset")
        for each in iterators
        if isinstance(each.get("_iterator_resource"), tf.__internal__.EagerTensor)
    ]


def inputs_of(stage: Any) -> list[Any]:
    return stage._inputs()


def graphs_of(stage: Any) -> list[Any]:
    """Those of the functions that one stage of a pipeline calls."""
    return [wrapper.function.graph for wrapper in stage._functions()]


def op_types_in(graph: Any) -> set[str]:
    """Those of the functions that it calls included."""
    functions = (each.cached_definition for each in graph._functions.values())
    inner = {node.op for function in functions for node in function.node_def}
    return inner | {op.type for op in graph.get_operations()}
