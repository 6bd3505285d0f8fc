"""Tells a broken installation from an op that XLA cannot compile."""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._diagnose import errors
from keras_xla_guard._diagnose.installation import DEFECTS
from keras_xla_guard._graph.definition import Form, define
from keras_xla_guard._graph.function import Function, launcher
from keras_xla_guard._report.findings import Finding, FindingError
from keras_xla_guard._rewrite.templates import Operand, template


def check_installation(device: str, message: str = "") -> None:
    """Raises `FindingError` if XLA can compile nothing for `device`.

    `message` is that of a failed compilation. If it names no known defect, a tiny function decides.
    """
    _raise_if_known(message)
    graph = template(_tiny_function, (Operand(tf.float32, (2,)),))
    try:
        function = Function(define(graph, "probe", Form.COMPILED))
        launcher(function, device)([tf.constant([1.0, 2.0])])
    except tf.errors.ResourceExhaustedError:
        return
    except tf.errors.OpError as error:
        _raise_if_known(error.message)
        detail = f"XLA cannot compile even a tiny function: {errors.gist(error.message)}"
        raise FindingError(Finding("xla-unavailable", detail=detail)) from None


def _raise_if_known(message: str) -> None:
    failure = errors.read(message)
    if failure is not None and failure.cause in DEFECTS:
        defect = DEFECTS[failure.cause]
        raise FindingError(Finding("xla-unavailable", detail=f"{defect.what} {defect.fix}"))


def _tiny_function(x: tf.Tensor) -> tf.Tensor:
    """On a GPU, these two ops need libdevice."""
    return tf.sin(tf.sqrt(x))
