"""Keeps the steps of one call in order, where each fetches its own batch.

Older Keras unrolls `steps_per_execution`, so the data can end in the middle of a call. Plain
TensorFlow has then applied every earlier step, and no later one. Of the step that found no batch,
it has made the updates that need none, such as to counts and seeds.
"""

from __future__ import annotations

from keras_xla_guard._graph.ir import Graph, Node, Value, written_handles


def order_updates_around_fetches(graph: Graph) -> None:
    """Without these edges, every fetch would run ahead of one large region."""
    # For each iterator, its last fetch and the updates since.
    fetches: dict[Value, Node] = {}
    updates: dict[Value, list[Node]] = {}
    fetch, previous, needs_the_batch = None, None, set[Node]()
    for node in graph.nodes:
        if node.op == "IteratorGetNext":
            iterator = node.inputs[0]
            node.controls = [*node.controls, *updates.get(iterator, ())]
            fetch, previous, needs_the_batch = node, fetches.get(iterator), {node}
            fetches[iterator], updates[iterator] = node, []
            continue
        if not needs_the_batch.isdisjoint(node.predecessors):
            needs_the_batch.add(node)
        if fetch and written_handles([node]):
            for since in updates.values():
                since.append(node)
            if previous and node not in needs_the_batch:
                node.controls = [*node.controls, previous]
                fetch.controls.append(node)
    if fetches:
        graph.tidy()
