"""The counters that plain TensorFlow advances even in the step that finds no more data.

Older Keras fetches the batch inside the step. When the data ends, the optimizer's step count, the
seeds and, for a fixed batch size, the metrics' counts have already moved, since nothing makes them
wait. Inside a region, they would wait.
"""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._graph.ir import ARGUMENT, Graph, Node, Value, ancestors, data_ancestors


def free_running_counters(graph: Graph) -> list[Node]:
    """Those of a graph that fetches its batch itself."""
    fetches = any(node.op == "IteratorGetNext" for node in graph.nodes)
    return counters_without_a_batch(graph) if fetches else []


def counters_without_a_batch(graph: Graph) -> list[Node]:
    """Their writes, and the ops that those need."""
    waiting = {arg for arg in graph.args if arg.dtypes != [tf.resource]}
    writes = []
    for node in graph.nodes:
        if node.bodies or "Iterator" in node.op or not waiting.isdisjoint(node.predecessors):
            waiting.add(node)
        elif node.op.startswith("Assign") and _is_a_count(node.inputs[-1]):
            writes.append(node)
    return [node for node in ancestors(writes) if node.inputs]


def _is_a_count(value: Value) -> bool:
    if value.dtype.is_integer:
        return True
    # Other scalars, such as a generator's loss, may need no batch and yet be most of the work.
    variables = (node for node in data_ancestors([value.node]) if node.op == ARGUMENT)
    return value.shape.rank == 0 and all(each.shapes[0].rank == 0 for each in variables)
