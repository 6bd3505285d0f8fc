"""Keeps the steps of one call in order, where each fetches its own batch."""

from __future__ import annotations

from keras_xla_guard._graph.ir import Graph, Node, Value, written_handles


def fetch_after_earlier_updates(graph: Graph) -> None:
    """When the data ends between two steps, the first has been applied.

    Older Keras unrolls `steps_per_execution`. Without these edges every fetch would run ahead of
    one large region, and the last batches of an epoch would be lost.
    """
    # For each iterator, the updates since its last fetch.
    updates: dict[Value, list[Node]] = {}
    for node in graph.nodes:
        if node.op == "IteratorGetNext":
            node.controls = [*node.controls, *updates.get(node.inputs[0], ())]
            updates[node.inputs[0]] = []
        elif updates and written_handles([node]):
            for since in updates.values():
                since.append(node)
