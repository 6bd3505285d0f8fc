"""Keeps what a reproducer will need of a failed trial."""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._build.region import Region
from keras_xla_guard._graph.evaluate import interpret, run_node
from keras_xla_guard._graph.ir import Node, Value
from keras_xla_guard._reproduce.evidence import Evidence, as_kept
from keras_xla_guard._trial.copies import Copies


def evidence_of(
    region: Region, inputs: list[tf.Tensor], nodes: list[Node], is_refusal: bool = False
) -> Evidence:
    """`nodes`, with the inputs that a plain run of the region gives them."""
    wanted, seen = set(nodes), dict[Value, object]()

    def note(node: Node, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        if node.source in wanted:
            for value, tensor in zip(node.source.inputs, tensors, strict=True):
                seen.setdefault(value, as_kept(tensor))
        return run_node(node, tensors)

    try:
        with tf.device(region.plan.colour.device):
            interpret(region.graph, Copies.for_region(region, inputs).inputs, note)
    except (tf.errors.OpError, MemoryError):
        seen.clear()  # The reproducer will make inputs up.
    return Evidence(tuple(nodes), seen, is_refusal)
