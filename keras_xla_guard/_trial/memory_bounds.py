"""Refuses padding and loop stacks that would take far more memory than the plain step does.

Their sizes follow from the shapes of a step's inputs, so they are read off XLA's own lowering,
which allocates nothing.
"""

from __future__ import annotations

import math
import re

import tensorflow as tf

from keras_xla_guard._build.executable import Executable
from keras_xla_guard._build.region import Region
from keras_xla_guard._compat.compiler_ir import function_ir
from keras_xla_guard._graph.evaluate import byte_size
from keras_xla_guard._graph.ir import Node
from keras_xla_guard._rewrite.loop_bounds import MOST_SPARE_STACK_BYTES
from keras_xla_guard._trial.outcomes import Failed, Fault

# A padded tensor may be this large, or else twice the largest that has no padding.
_MOST_PADDED_BYTES = 24 << 20
_INSTRUCTION = re.compile(r" = (.*?) ([a-z][\w-]*)\((?:.*op_name=\"([^\"]*)\")?")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")


def oversized_buffer(
    executable: Executable, region: Region, inputs: list[tf.Tensor]
) -> Failed | None:
    loose = executable.prepared.loosely_bounded.intersection(region.plan.walk())
    if not region.requirements.padded and not loose:
        return None
    try:
        with region.compiling():
            hlo = function_ir(
                region.xla.name, region.xla_inputs(inputs), "hlo", region.plan.colour.device
            )
    except (ValueError, tf.errors.OpError, MemoryError):
        return None  # The compilation that follows has the better message.
    padded, others = dict[Node, int](), [0]
    for shape, opcode, name in (
        m.groups() for m in map(_INSTRUCTION.search, hlo.splitlines()) if m
    ):
        written = region.definition.nodes.get((name or "").rpartition("/")[2])
        node, sizes = written and written.source, _array_bytes(shape)
        if opcode == "while" and node in loose and sum(sizes) > MOST_SPARE_STACK_BYTES:
            detail = f"It may end early, and XLA would reserve {sum(sizes) >> 20:,} MiB for it."
            return Failed(Fault.OUT_OF_MEMORY, detail, node)
        if node is not None and node in executable.plan.padded_by:
            padded[node] = max([padded.get(node, 0), *sizes])
        elif node is not None and not node.bodies:
            others += sizes
    others += map(byte_size, inputs)
    largest = max(padded, key=padded.__getitem__, default=None)
    if largest is not None and padded[largest] > max(_MOST_PADDED_BYTES, 2 * max(others)):
        return Failed(Fault.OUT_OF_MEMORY, "Its padding would take too much memory.", largest)
    return None


def _array_bytes(shape: str) -> list[int]:
    return [
        math.prod(int(size) for size in sizes.split(",") if size) * int(bits or 8) // 8
        for bits, sizes in _ARRAY.findall(shape)
    ]
