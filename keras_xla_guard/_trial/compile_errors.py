"""Finds the op behind a compile error: from the message, or else by compiling less and less."""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._build.region import Region
from keras_xla_guard._diagnose import errors
from keras_xla_guard._graph.definition import Definition
from keras_xla_guard._graph.ir import Node
from keras_xla_guard._trial.copies import Copies
from keras_xla_guard._trial.outcomes import OUT_OF_MEMORY_ERRORS, Failed, Fault


def explain(region: Region, inputs: list[tf.Tensor], message: str) -> Failed:
    culprit = named_op(region, region.definition, message)
    # With padding in the region, the first remedy is to do without it.
    if culprit is None and not region.requirements.padded:
        culprit = _bisect(region, inputs)
    return failure(message, culprit)


def failure(message: str, culprit: Node | None) -> Failed:
    detail = f"XLA said: {errors.gist(message)}"
    return Failed(Fault.COMPILE_ERROR, detail, culprit, is_general=errors.lacks_a_kernel(message))


def named_op(region: Region, definition: Definition, message: str) -> Node | None:
    own = {node for node in region.plan.walk() if node.op != "Const"}
    named = (definition.nodes.get(name) for name in errors.named_nodes(message))
    return next((node.source for node in named if node and node.source in own), None)


def _bisect(region: Region, inputs: list[tf.Tensor]) -> Node | None:
    nodes = region.plan.nodes
    given = dict(zip(region.inputs, inputs, strict=True))

    def compiles(count: int) -> bool:
        later = {value for node in nodes[count:] for value in node.dependencies}
        later.update(region.plan.outputs)
        outputs = [
            value
            for node in nodes[:count]
            for value in node.outputs
            if value in later and value.dtype not in (tf.variant, tf.resource, tf.string)
        ]
        part = region.part(nodes[:count], outputs)
        try:
            part.run_compiled(Copies.for_region(part, [given[v] for v in part.inputs]).inputs)
        except OUT_OF_MEMORY_ERRORS:
            return True  # Memory is taken only once the compilation is through.
        except tf.errors.OpError:
            return False
        return True

    good, bad = 0, len(nodes)
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if compiles(middle) else (good, middle)
    return nodes[bad - 1]
