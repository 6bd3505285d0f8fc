"""Keeps what was decided for a graph between processes, as one JSON file in a folder."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from keras_xla_guard._cache.store import Store
from keras_xla_guard._diagnose.obstacles import Obstacle
from keras_xla_guard._partition.plan import Policy
from keras_xla_guard._rewrite.prepare import Prepared
from keras_xla_guard._schedule.variants import Family, Search, Shape, Variant

# A file's name depends on the guard's source, so one of an earlier format is never opened.
FORMAT_VERSION = 3
# What trials find, as opposed to what the user asks for or a variant tries.
_LEARNED = ("compile-error", "wrong-result", "control-flow")


@dataclasses.dataclass(frozen=True)
class Entry:
    search: Search = dataclasses.field(default_factory=Search)
    # Ops that failed in XLA, by their ids.
    failed: Mapping[int, Obstacle] = dataclasses.field(default_factory=dict)
    # Machine code that has agreed with plain, by the name of each region and its shapes.
    verified: frozenset[str] = frozenset()

    def with_search(self, search: Search) -> Entry:
        search = dataclasses.replace(search, compiled=self.search.compiled)
        return dataclasses.replace(self, search=search)

    def with_code(self, variant: Variant, shape: Shape, verified: Iterable[str]) -> Entry:
        shapes = self.search.compiled.get(variant, frozenset()) | {shape}
        search = dataclasses.replace(
            self.search, compiled={**self.search.compiled, variant: shapes}
        )
        return Entry(search, self.failed, self.verified.union(verified))

    def with_failures_of(self, policy: Policy, prepared: Prepared) -> Entry:
        failed = {
            node.id: reason
            for node, reason in policy.excluded.items()
            if isinstance(reason, Obstacle) and reason.id in _LEARNED
            if node not in prepared.added and node not in prepared.obstacles
        }
        return dataclasses.replace(self, failed={**self.failed, **failed})

    def applied_to(self, policy: Policy, prepared: Prepared) -> Policy:
        nodes = (node for node in prepared.graph.walk() if node not in prepared.added)
        failed = {node: self.failed[node.id] for node in nodes if node.id in self.failed}
        return dataclasses.replace(policy, excluded={**failed, **policy.excluded})


def load(key: str, store: Store) -> Entry:
    return store.read(f"{key}.json", _decode) or Entry()


def save(key: str, entry: Entry, store: Store) -> None:
    store.write(f"{key}.json", json.dumps(_encode(entry), indent=1).encode())


def _encode(entry: Entry) -> dict[str, Any]:
    search = entry.search
    return {
        "version": FORMAT_VERSION,
        "first_guess": search.first_guess and _encode_variant(search.first_guess),
        "families": [family.value for family in search.families],
        "times": [[_encode_variant(each), time] for each, time in search.times.items()],
        "unusable": [_encode_variant(each) for each in search.unusable],
        "compiled": [[_encode_variant(v), list(shapes)] for v, shapes in search.compiled.items()],
        "block": search.block,
        "verified": sorted(entry.verified),
        "failed": [{"op": n, "id": o.id, "detail": o.detail} for n, o in entry.failed.items()],
    }


def _encode_variant(variant: Variant) -> dict[str, Any]:
    return {**variant._asdict(), "families": sorted(each.value for each in variant.families)}


def _decode(content: bytes) -> Entry:
    record = json.loads(content)
    failed = {int(op["op"]): Obstacle(op["id"], str(op["detail"])) for op in record["failed"]}
    if any(obstacle.id not in _LEARNED for obstacle in failed.values()):
        raise ValueError("it holds an unknown finding")
    times = {_decode_variant(each): float(time) for each, time in record["times"]}
    if not all(0 < time < math.inf for time in times.values()) or record["block"] < 0:
        raise ValueError("it holds an impossible number")
    search = Search(
        record["first_guess"] and _decode_variant(record["first_guess"]),
        tuple(map(Family, record["families"])),
        times,
        frozenset(map(_decode_variant, record["unusable"])),
        {
            _decode_variant(variant): frozenset(tuple(map(tuple, each)) for each in shapes)
            for variant, shapes in record["compiled"]
        },
        int(record["block"]),
    )
    return Entry(search, failed, frozenset(map(str, record["verified"])))


def _decode_variant(record: Any) -> Variant:
    families = frozenset(map(Family, record["families"]))
    return Variant(families, bool(record["uses_xla"]), bool(record["is_merged"]))
