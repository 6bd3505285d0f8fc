"""The private names that it takes to put the guard's functions into a SavedModel."""

from __future__ import annotations

import gc
import importlib
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from keras_xla_guard._compat import attributes
from keras_xla_guard._compat.tf_internals import FlatCall


def traceable(protos: Iterable[Any], name: str) -> FlatCall:
    """Calls the function `name` from a trace, which takes it in with all that it calls."""
    loader = importlib.import_module("tensorflow.python.saved_model.function_deserialization")
    library = tf.compat.v1.GraphDef().library
    library.function.extend({proto.signature.name: proto for proto in protos}.values())
    for function in library.function:
        function.attr.pop(attributes.NO_SPECIALIZING, None)  # No loader takes this hint.
    concrete = loader.load_function_def_library(library)[name]
    dtypes = [tensor.dtype for tensor in concrete.graph.outputs]
    return lambda inputs: tf.raw_ops.StatefulPartitionedCall(args=inputs, Tout=dtypes, f=concrete)


def owners_of(captured: Sequence[tf.Tensor]) -> list[Any]:
    """The variables, tables and assets behind a trace's captured tensors.

    A function may reach them through any closure or global, so only the collector knows them all.
    """
    resources = importlib.import_module("tensorflow.python.trackable.resource")
    holders = {
        tf.Variable: "_handle",
        resources.CapturableResource: "_resource_handle_value",
        tf.saved_model.Asset: "_path",
    }
    wanted, everything = {id(tensor) for tensor in captured}, gc.get_objects()
    names = {
        kind: name
        for kind in set(map(type, everything))
        for holder, name in holders.items()
        if holder in kind.__mro__
    }
    return [
        each
        for each in everything
        if type(each) in names and id(vars(each).get(names[type(each)])) in wanted
    ]
