"""Sees to it that a file of `mode="off"` runs on a server that has no XLA."""

from __future__ import annotations

import re
from typing import Any

import tensorflow as tf

from keras_xla_guard._compat import saved_graph, tf_internals
from keras_xla_guard._diagnose import errors

_PLAIN_DEVICES = ("CPU", "GPU", "DEFAULT")
_STACK = re.compile(r"Detected at node .*|<stack traces unavailable>|^ +File .*", re.MULTILINE)
ADVICE = "Replace that op, or export in another mode and serve with XLA switched on."


def needs_xla(op_type: str) -> bool:
    # The kernels that these have for ordinary devices only start XLA.
    if op_type.startswith("Xla"):
        return True
    devices = {kernel.device_type for kernel in tf_internals.registered_kernels(op_type)}
    return devices.isdisjoint(_PLAIN_DEVICES) and any("XLA" in each for each in devices)


def remove_xla(folder: str, examples: tuple[Any, ...]) -> None:
    """The target's own `jit_compile=True` functions are traced already, so the file is edited."""
    if not saved_graph.remove_xla_attributes(folder):
        return
    # A plain kernel may refuse a type or a layout that XLA takes, and only a run shows that.
    loaded = tf.saved_model.load(folder)
    try:
        loaded.serve(*examples)
    except tf.errors.ResourceExhaustedError:
        return  # The second copy of the weights says nothing about the file.
    except tf.errors.OpError as error:
        op = _failed_op(loaded.signatures["serve"].graph, error.message)
        said = errors.gist(_STACK.sub("", error.message))
        raise ValueError(
            f'Nothing was exported. With mode="off" the file has no XLA, and without XLA {op} '
            f"fails on the example: {said}\n{ADVICE}"
        ) from None


def _failed_op(graph: Any, message: str) -> str:
    """The message names a node, maybe after the calls around it, and the graph has its type."""
    named = f"/{next(iter(errors.named_nodes(message)), '')}"
    functions = graph.as_graph_def().library.function
    nodes = [n for f in functions for n in f.node_def if named.endswith(f"/{n.name}")]
    node = max(nodes, key=lambda each: len(each.name), default=None)
    return "an op" if node is None else f"{node.op} (node {node.name})"
