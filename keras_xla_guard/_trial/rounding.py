"""Tells a wrong result from rounding that the step itself amplifies."""

from __future__ import annotations

import math
import re

import numpy as np
import tensorflow as tf

from keras_xla_guard._graph.attrs import encode
from keras_xla_guard._graph.evaluate import interpret, run_node
from keras_xla_guard._graph.ir import LOOPS, Graph, Node, within
from keras_xla_guard._trial.comparison import Digest, Jitter, Precision

_SUMS = re.compile(
    r"^(Sum|Mean|Cumsum|Add|AddV2|AddN|Sub|BiasAdd|BiasAddGrad|UnsortedSegmentSum|Einsum)$"
    r"|MatMul|Conv[23]"
)
# Ops that round their result. The others move, select or compare numbers.
_ROUNDS = re.compile(
    _SUMS.pattern + r"|^(Mul|RealDiv|Square|SquaredDifference|Sqrt|Rsqrt|Exp|Log|Pow|Tanh|Sigmoid"
    r"|Softmax|LogSoftmax|Erf|Sin|Cos|Cast)(Grad)?$|BatchNorm|AvgPool"
)
_CROSS_ENTROPIES = ("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits")
_REDUCTIONS = ("Sum", "Mean", "BiasAddGrad")
# A loop that moves its results by this many times the tolerance is no test of its body.
_AMPLIFIED = 10


def run_with_noise(graph: Graph, inputs: list[tf.Tensor], level: int) -> list[tf.Tensor]:
    """Runs `graph` plain, with every op rounding in another way.

    Moving the inputs alone is not enough: terms that cancel, as in the gradient of a bias before
    batch normalization, cancel for any input.
    """
    jitter, generator = Jitter(None, level), np.random.default_rng(level)

    def run(node: Node, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        outputs = run_node(node, tensors)
        if node.is_exact:
            return outputs
        if node.op in _REDUCTIONS and node.dtypes[0].is_floating:
            # A long sum is off by a share of its terms, however small the result is.
            share = Precision.of(node.dtypes[0]).step / 4 ** (Jitter.LEVELS[-1] - level)
            shares = tf.cast(share * generator.uniform(-1, 1, outputs[0].shape), node.dtypes[0])
            outputs = [_summed_exactly(node, tensors) + shares * _size_of_terms(node, tensors)]
        return list(map(jitter, outputs)) if node.bodies or _ROUNDS.search(node.op) else outputs

    return interpret(graph, inputs, run)


def _summed_exactly(node: Node, inputs: list[tf.Tensor]) -> tf.Tensor:
    """In 16 bits it is often the plain kernel's running total that is far off, and not XLA's."""
    wide = node.copy(node.inputs, [])
    wide.set_attr("T", encode("type", tf.float64))
    (total,) = run_node(wide, [tf.cast(inputs[0], tf.float64), *inputs[1:]])
    return tf.cast(total, node.dtypes[0])


def has_a_chaotic_loop(graph: Graph, inputs: list[tf.Tensor], precision: Precision) -> bool:
    """Whether a loop turns one rounding of its state into another result."""
    found = []

    def nudged(tensor: tf.Tensor) -> tf.Tensor:
        step = 4 * precision.step
        return (
            tensor * (1 + step) + step * tf.cast(tf.equal(tensor, 0), tensor.dtype)
            if tensor.dtype.is_floating
            else tensor
        )

    def run(node: Node, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        outputs = run_node(node, tensors)
        if any(inner.op in LOOPS for inner in within([node])):
            for exact, moved in zip(
                outputs, run_node(node, list(map(nudged, tensors))), strict=True
            ):
                digest = Digest.of(exact)
                found.append(
                    digest.distance(Digest.of(moved)) > _AMPLIFIED * digest.allowance(precision)
                )
        return outputs

    if any(node.op in LOOPS for node in graph.walk()):
        interpret(graph, inputs, run)
    return any(found)


def rounding_of_terms(node: Node, inputs: list[tf.Tensor], precision: Precision) -> float:
    """For an op that adds up terms: how far their rounding can move its result."""
    if node.op in _CROSS_ENTROPIES:
        return _rounding_of_probabilities(inputs[0])
    if not _SUMS.search(node.op) or not node.dtypes[0].is_floating:
        return 0.0
    terms = Digest.of(_size_of_terms(node, inputs))
    return 2 * precision.step * float(np.linalg.norm(terms.numbers))


def _rounding_of_probabilities(logits: tf.Tensor) -> float:
    """A confident row's loss and gradient are a probability's distance from 1, rounded as 1 is."""
    own = Precision.of(logits.dtype).step
    rows, classes = [1, 1, *logits.shape.as_list()][-2:]  # The dense op broadcasts.
    # The sum over the classes is held to 32 bits at least, or a wide row would allow anything.
    of_the_sum = min(own, Precision.of(tf.float32).step) * math.sqrt(classes)
    return 2 * max(own, of_the_sum) * math.sqrt(rows)


def _size_of_terms(node: Node, inputs: list[tf.Tensor]) -> tf.Tensor:
    sizes = [tf.abs(each) if each.dtype.is_floating else each for each in inputs]
    return sizes[0] + sizes[1] if node.op == "Sub" else run_node(node, sizes)[0]
