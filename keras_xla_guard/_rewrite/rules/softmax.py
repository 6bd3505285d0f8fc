"""Softmax and its losses, which subtract the largest logit of a row from the others."""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._compat.tf_internals import is_before
from keras_xla_guard._rewrite.registry import Op, Site, rule
from keras_xla_guard._rewrite.rules._opaque import PRODUCTS, is_made_by, opaque
from keras_xla_guard._rewrite.rules._shared import (
    computes_floats,
    computes_floats_on_a_cpu,
)
from keras_xla_guard._rewrite.rules.input_checks import in_range, takes_data
from keras_xla_guard._rewrite.templates import require


def _goes_to_a_library(site: Site) -> bool:
    return is_before(2, 22) and site.node.dtypes[0] == tf.float32 and computes_floats_on_a_cpu(site)


@rule("Softmax", finding="", when=_goes_to_a_library)
def spoil_the_whole_row(op: Op, logits: tf.Tensor) -> tf.Tensor:
    """Older releases hand the usual form to oneDNN, which gives zeros beside a NaN."""
    logits = opaque(logits)
    powers = opaque(tf.exp(logits - tf.reduce_max(logits, -1, keepdims=True)))
    return powers * (1 / tf.reduce_sum(powers, -1, keepdims=True))


def _has_scaled_logits(site: Site) -> bool:
    return computes_floats(site) and is_made_by(site.node.inputs[0], PRODUCTS)


@rule("Softmax", "LogSoftmax", "SoftmaxCrossEntropyWithLogits", finding="", when=_has_scaled_logits)
def round_the_logits(op: Op, logits: tf.Tensor, *labels: tf.Tensor) -> list[tf.Tensor]:
    """Fused, a masked logit minus itself is its rounding error, and its exp is 0 or infinity."""
    return op.keep(opaque(logits), *labels)


@rule("SparseSoftmaxCrossEntropyWithLogits", finding="", when=takes_data)
def check_labels(op: Op, logits: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
    """A GPU gives NaN for a bad label, as XLA does."""
    if op.device_type != "GPU":
        require(in_range(labels, tf.shape(logits)[1]))
    return op.keep(opaque(logits), labels)
