"""Tells the user that an error in a step is the one that plain TensorFlow raises too."""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._compat import tf_internals
from keras_xla_guard._diagnose import errors
from keras_xla_guard._graph.ir import Graph
from keras_xla_guard._report import text
from keras_xla_guard._report.findings import Finding

# The end of the data is no error, and memory or a lost worker is not the op's fault.
_NOT_THE_OPS = (
    tf.errors.OutOfRangeError,
    tf.errors.ResourceExhaustedError,
    tf.errors.CancelledError,
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
)
_VERDICT = f"{text.PREFIX}XLA is not the cause: this error comes from plain TensorFlow."


def clear_xla(error: tf.errors.OpError, graph: Graph) -> None:
    if isinstance(error, _NOT_THE_OPS) or "xla_guard_region" in error.message:
        return
    nodes = {node.name: node for node in graph.walk()}
    place = ""
    for name in errors.named_nodes(error.message):
        # Lowering a loop or a branch puts its name in front.
        parts = name.split("/")
        node = next(filter(None, (nodes.get("/".join(parts[n:])) for n in range(len(parts)))), None)
        if node is not None:
            lines = text.where(Finding("", layer=node.origin.layer, source=node.origin.source()))
            place = f" It is raised by {node.op} at {lines[0].strip()}." if lines else ""
            break
    if _VERDICT not in error.message:
        tf_internals.append_to_message(error, _VERDICT + place)


def clear_xla_of_tracing(error: Exception) -> None:
    """The step is traced as plain TensorFlow, so nothing raised there is XLA's doing."""
    if isinstance(error, tf.errors.OpError):
        if not isinstance(error, _NOT_THE_OPS) and _VERDICT not in error.message:
            tf_internals.append_to_message(error, _VERDICT)
    elif len(error.args) == 1 and str(error) == error.args[0] and _VERDICT not in str(error):
        error.args = (f"{error.args[0]}\n{_VERDICT}",)
    elif _VERDICT not in str(error) and _VERDICT not in getattr(error, "__notes__", ()):
        vars(error).setdefault("__notes__", []).append(_VERDICT)
