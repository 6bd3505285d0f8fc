"""Decides which ops run outside XLA. One that does takes its loop and its lists with it."""

from __future__ import annotations

import collections

from keras_xla_guard._diagnose import hazards
from keras_xla_guard._diagnose.obstacles import Exclusion, Obstacle, Unreported, assertion_messages
from keras_xla_guard._graph.containers import Container
from keras_xla_guard._graph.ir import Graph, Node, Value
from keras_xla_guard._partition.plan import Colour, Policy
from keras_xla_guard._rewrite.prepare import Prepared


class Placement:
    def __init__(self, prepared: Prepared, policy: Policy) -> None:
        self._prepared, self._policy = prepared, policy
        self.outside: dict[Node, Exclusion] = {}
        self.graph_of: dict[Node, Graph] = {}
        # The loop or branch that a graph is a body of.
        self.owner: dict[Graph, Node] = {}
        # Nodes that are all in one region, or else all outside.
        self.ties: list[list[Node]] = []
        self._ties_of: dict[Node, list[list[Node]]] = collections.defaultdict(list)
        for graph in prepared.graph.graphs():
            self._index(graph)
        containers = prepared.knowledge.containers
        self.ties += [each.nodes + each.carriers for each in containers if each.nodes]
        for tie in self.ties:
            for node in tie:
                self._ties_of[node].append(tie)
        self._spread_ties: set[int] = set()

    def _index(self, graph: Graph) -> None:
        self.graph_of.update(dict.fromkeys(graph.args + graph.nodes, graph))
        for node in graph.nodes:
            self.owner.update(dict.fromkeys(node.bodies, node))
        messages = assertion_messages(graph)
        if messages:
            users = graph.users()
            self.ties += [[node, *users[Value(node)]] for node in messages if node.op != "Const"]

    def colour(self, node: Node) -> Colour | None:
        if node in self.outside:
            return None
        policy = self._policy
        return Colour(self._prepared.devices[node], node in policy.varying, node in policy.relaxed)

    def exclude(self, node: Node, reason: Exclusion) -> None:
        if isinstance(reason, Obstacle) or node not in self.outside:
            self.outside[node] = reason
        pending = [node]
        while pending:
            current = pending.pop()
            followers = [self.owner.get(self.graph_of[current])]
            for tie in self._ties_of.get(current, ()):
                if id(tie) not in self._spread_ties:
                    self._spread_ties.add(id(tie))
                    followers += tie
            for other in followers:
                if other is not None and other not in self.outside:
                    self.outside[other] = Unreported.FOLLOWS
                    pending.append(other)

    def exclude_what_cannot_be_whole(self) -> None:
        """Loops and branches that span devices, and lists that XLA cannot hold."""
        root = self._prepared.graph
        for node in root.walk():
            owner = self.owner.get(self.graph_of[node])
            if owner is not None and node.op != "Const":
                devices = self._prepared.devices
                if devices[node] != devices[owner] or node in self._policy.relaxed:
                    self.exclude(owner, Unreported.FOLLOWS)
        edge = {*root.results, *(Value(arg) for arg in root.args)}
        for container in self._prepared.knowledge.containers:
            leaves = [node for node in container.nodes if not node.bodies]
            if container.nodes and not any(node in self.outside for node in container.nodes):
                crosses = not edge.isdisjoint(container.values)
                if crosses or not _fits_xla(container):
                    first = (leaves or container.nodes)[0]
                    self.exclude(first, Obstacle("tensor-list"))

    def lifted(self, node: Node, graph: Graph) -> Node | None:
        """`node`, or the loop or branch of `graph` that holds it."""
        current: Node | None = node
        while current is not None and self.graph_of[current] is not graph:
            current = self.owner.get(self.graph_of[current])
        return current


def _fits_xla(container: Container) -> bool:
    if container.is_optional:
        return container.is_plain_storage and len(container.stores) == 1
    if "EmptyTensorList" in container.ops:
        return container.ops <= hazards.STACK_OPS
    changes_size = any(
        (hazards.grows_an_array(node) or node.op == "TensorListResize") and node.rewrite is None
        for node in container.nodes
    )
    return container.ops <= hazards.ARRAY_OPS and not changes_size
