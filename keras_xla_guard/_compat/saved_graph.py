"""The private names that it takes to edit a SavedModel that has been written."""

from __future__ import annotations

import importlib
import pathlib
from typing import Any

_XLA_PREFIX = "_xla"


def remove_xla_attributes(folder: str) -> bool:
    """Makes each compiled function an ordinary one, and returns whether the file had any."""
    path = pathlib.Path(folder, "saved_model.pb")
    protos = importlib.import_module("tensorflow.core.protobuf.saved_model_pb2")
    saved = protos.SavedModel.FromString(path.read_bytes())
    (graph,) = (each.graph_def for each in saved.meta_graphs)
    functions = graph.library.function
    nodes = [*graph.node, *(node for function in functions for node in function.node_def)]
    if not sum(_remove_from(each.attr) for each in (*functions, *nodes)):
        return False
    path.write_bytes(saved.SerializeToString(deterministic=True))
    # The fingerprint holds a checksum of the graph.
    prints = importlib.import_module("tensorflow.python.saved_model.fingerprinting_utils")
    prints.write_fingerprint(folder)
    return True


def _remove_from(attrs: Any) -> int:
    names = [name for name in attrs if name.lower().startswith(_XLA_PREFIX)]
    for name in names:
        del attrs[name]
    # A call can also set attributes on the function that it names.
    called = [value.func for value in attrs.values() if value.HasField("func")]
    return len(names) + sum(_remove_from(function.attr) for function in called)
