"""Keeps XLA from working out a costly op on constants as it compiles.

Its interpreter is thousands of times slower than a kernel, so that a convolution of a constant
mask can take longer than the whole job.
"""

from __future__ import annotations

import re

from keras_xla_guard._diagnose.constants import constant_inputs, named_constant_inputs
from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.ir import Graph, Value, data_ancestors
from keras_xla_guard._graph.knowledge import MEASURES, Knowledge
from keras_xla_guard._rewrite.context import Context

_COSTLY = re.compile(r"Conv|Pool|MatMul|Einsum|^Cum|^Resize|^TopK|FFT|^Extract\w+Patches")
_LARGEST_FOLDED = 1024


def shield_costly_constants(graph: Graph, context: Context) -> None:
    costly = [(each, n) for each in graph.graphs() for n in each.nodes if _COSTLY.search(n.op)]
    knowledge = Knowledge(graph, context.constants)
    costly = [(each, node) for each, node in costly if Value(node) in knowledge]
    if not costly:
        return
    sizes = (value.node for node in graph.walk() for value in constant_inputs(node, knowledge))
    needed = set(data_ancestors(sizes, through=lambda node: node.op not in MEASURES))
    for inner, node in costly:
        data = [value for value in node.inputs if value not in named_constant_inputs(node)]
        is_small = (node.shapes[0].num_elements() or _LARGEST_FOLDED + 1) <= _LARGEST_FOLDED
        if node not in needed and node.dtypes[0].is_floating and not is_small:
            shielded = Builder(inner.nodes, node).value("XlaOptimizationBarrier", data[:1])
            node.inputs[node.inputs.index(data[0])] = shielded
            inner.tidy()
