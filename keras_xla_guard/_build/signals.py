"""Orders ops on different devices without waiting for either.

TensorFlow turns a control edge between the host and a GPU into a copy, which waits for all the work
queued on that GPU. An int32 stays in host memory on every device, so passing one waits for nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping

from keras_xla_guard._compat import attributes
from keras_xla_guard._graph.attrs import encode
from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.ir import ARGUMENT, Graph, Node, ancestors


def signal_between_devices(graph: Graph, placed: Mapping[Node, str]) -> None:
    """Replaces the control edges that change device. `placed` has the nodes that name none."""
    added: list[Node] = []

    @functools.cache
    def signal(source: Node, origin: str, destination: str) -> Node:
        sent = Builder(added, device=origin).constant(0, after=[source])
        received = Builder(added, device=destination).node("Identity", sent)
        for node in (sent.node, received):
            # Grappler would fold the pair back into a control edge.
            node.set_attr(attributes.KEEP_FROM_GRAPPLER, encode("bool", True))
        return received

    for node in graph.nodes:
        here = placed.get(node, node.device)
        origins = (placed.get(other, other.device) for other in node.controls)
        node.controls = [
            signal(other, origin, here) if origin and here and origin != here else other
            for other, origin in zip(node.controls, origins, strict=True)
        ]
    if added:
        graph.nodes = [node for node in ancestors(graph.nodes) if node.op != ARGUMENT]
