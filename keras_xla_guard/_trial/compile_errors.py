"""Finds the op behind a compile error: from the message, or else by compiling less and less."""

from __future__ import annotations

import dataclasses

import tensorflow as tf

from keras_xla_guard._build.region import Region
from keras_xla_guard._diagnose import errors
from keras_xla_guard._graph.ir import Node
from keras_xla_guard._trial.copies import Copies
from keras_xla_guard._trial.verdicts import Failed


def explain(region: Region, inputs: list[tf.Tensor], message: str) -> Failed:
    culprit = _named_op(region, message)
    # With padding in the region, the first remedy is to do without it.
    if culprit is None and not region.padded:
        culprit = _bisect(region, inputs)
    detail = f"XLA said: {errors.gist(message)}"
    return Failed("compile-error", detail, culprit, is_general=errors.lacks_a_kernel(message))


def _named_op(region: Region, message: str) -> Node | None:
    own = set(region.plan.walk())
    for name in errors.named_nodes(message):
        node = region.xla.nodes.get(name)
        if node is not None and node.source in own and node.source.op != "Const":
            return node.source
    return None


def _bisect(region: Region, inputs: list[tf.Tensor]) -> Node | None:
    nodes = region.plan.nodes
    given = dict(zip(region.inputs, inputs, strict=True))

    def compiles(count: int) -> bool:
        later = {value for node in nodes[count:] for value in node.inputs} | set(
            region.plan.outputs
        )
        outputs = [
            value
            for node in nodes[:count]
            for value in node.outputs
            if value in later and value.dtype not in (tf.variant, tf.resource, tf.string)
        ]
        part = Region(dataclasses.replace(region.plan, nodes=nodes[:count], outputs=outputs), ())
        try:
            part.run_compiled(Copies(part, [given[value] for value in part.inputs]).inputs)
        except tf.errors.OpError:
            return False
        return True

    good, bad = 0, len(nodes)
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if compiles(middle) else (good, middle)
    return nodes[bad - 1]
