"""Finds the op behind a compile error: from the message, or else by compiling less and less."""

from __future__ import annotations

import dataclasses

import tensorflow as tf

from keras_xla_guard._build.region import Region
from keras_xla_guard._diagnose import errors
from keras_xla_guard._graph.definition import Definition
from keras_xla_guard._graph.ir import Node
from keras_xla_guard._trial.availability import check_installation
from keras_xla_guard._trial.bisection import first_bad_op
from keras_xla_guard._trial.evidence import evidence_of
from keras_xla_guard._trial.mappings import has_room_for_code
from keras_xla_guard._trial.outcomes import OUT_OF_MEMORY_ERRORS, Failed, Fault


def explain(region: Region, inputs: list[tf.Tensor], message: str) -> Failed:
    check_installation(region.plan.colour.device, message)
    culprit = named_op(region, region.definition, message)
    # With padding in the region, the first remedy is to do without it.
    can_bisect = not region.requirements.padded and has_room_for_code(region.plan.colour.device)
    if culprit is None and can_bisect:
        culprit = first_bad_op(region, inputs, _compiles)
    evidence = evidence_of(region, inputs, [culprit], is_refusal=True) if culprit else None
    return dataclasses.replace(failure(message, culprit), evidence=evidence)


def failure(message: str, culprit: Node | None) -> Failed:
    detail = f"XLA said: {errors.gist(message)}"
    return Failed(Fault.COMPILE_ERROR, detail, culprit, is_general=errors.lacks_a_kernel(message))


def named_op(region: Region, definition: Definition, message: str) -> Node | None:
    own = {node for node in region.plan.walk() if node.op != "Const"}
    named = (definition.nodes.get(name) for name in errors.named_nodes(message))
    return next((node.source for node in named if node and node.source in own), None)


def _compiles(part: Region, inputs: list[tf.Tensor]) -> bool:
    try:
        part.run_compiled(inputs)
    except OUT_OF_MEMORY_ERRORS:
        return True  # Memory is taken only once the compilation is through.
    except tf.errors.OpError:
        return False
    return True
