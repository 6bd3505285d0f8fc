"""The counters that plain TensorFlow advances even in the step that finds no more data.

Older Keras fetches the batch inside the step. When the data ends, the optimizer's step count and
the seeds have already moved, since nothing makes them wait. Inside a region, they would wait.
"""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._graph.ir import Graph, Node, ancestors


def free_running_counters(graph: Graph) -> list[Node]:
    """Their writes, and the ops that those need."""
    if not any(node.op == "IteratorGetNext" for node in graph.nodes):
        return []
    waiting = {arg for arg in graph.args if arg.dtypes != [tf.resource]}
    writes = []
    for node in graph.nodes:
        if node.bodies or "Iterator" in node.op or not waiting.isdisjoint(node.predecessors):
            waiting.add(node)
        elif node.op.startswith("Assign") and node.inputs[-1].dtype.is_integer:
            writes.append(node)
    return [node for node in ancestors(writes) if node.inputs]
