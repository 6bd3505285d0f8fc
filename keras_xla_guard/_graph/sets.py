"""Disjoint sets."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)


class DisjointSets(Generic[Item]):
    def __init__(self) -> None:
        self._parents: dict[Item, Item] = {}

    def find(self, item: Item) -> Item:
        root = item
        while root in self._parents:
            root = self._parents[root]
        while item != root:
            self._parents[item], item = root, self._parents[item]
        return root

    def join(self, items: Iterable[Item]) -> None:
        roots = list(dict.fromkeys(self.find(item) for item in items))
        for root in roots[1:]:
            self._parents[root] = roots[0]
