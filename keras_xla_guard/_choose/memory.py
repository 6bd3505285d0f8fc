"""Remembers what was decided for a graph: in this process, and in `cache_dir` between processes.

An entry only saves timing and failed compilations. Every region is still verified.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import platform
import tempfile
from typing import Any

import keras
import tensorflow as tf

from keras_xla_guard._choose.candidates import FAMILIES, Choice
from keras_xla_guard._diagnose.obstacles import Obstacle
from keras_xla_guard._diagnose.target import Target
from keras_xla_guard._graph.ir import Graph, Node
from keras_xla_guard._options import Options
from keras_xla_guard._partition.plan import Policy

FORMAT_VERSION = 1
# What trials find, as opposed to what the user asks for or a candidate tries.
_LEARNED = ("compile-error", "wrong-result", "control-flow")
# These differ between two builds of one architecture, and change no plan.
_INCIDENTAL = frozenset(
    "value seed seed2 token shared_name message template body cond branches then_branch "
    "else_branch".split()
)
_in_process: dict[str, Entry] = {}


class UnusableCache(Exception):
    """Its message is a sentence for the user."""


@dataclasses.dataclass(frozen=True)
class Entry:
    # The step time of each plan, as a share of plain's. Empty if none was timed.
    shares: dict[Choice, float]
    # Ops that failed in XLA, by their place in the graph.
    failed: dict[int, Obstacle]

    @classmethod
    def of(cls, graph: Graph, policy: Policy, shares: dict[Choice, float]) -> Entry:
        obstacles = enumerate(policy.excluded.get(node) for node in graph.walk())
        return cls(shares, {place: o for place, o in obstacles if o and o.id in _LEARNED})

    def applied_to(self, graph: Graph, policy: Policy) -> Policy:
        nodes = enumerate(graph.walk())
        failed = {node: self.failed[place] for place, node in nodes if place in self.failed}
        return dataclasses.replace(policy, excluded={**failed, **policy.excluded})


def key_for(graph: Graph, target: Target, options: Options) -> str:
    digest = hashlib.sha256()
    setting = [target.default_device, target.deterministic, *target.variable_devices.values()]
    outside = sorted(entry if isinstance(entry, str) else entry.name for entry in options.outside)
    chosen = [options.mode, options.determinism, outside]
    digest.update(repr([setting, chosen, _machine()]).encode())
    for inner in graph.graphs():
        places: dict[Node, int] = {}
        for node in inner.args + inner.nodes:
            places[node] = len(places)
            inputs = [(places[value.node], value.port) for value in node.inputs]
            digest.update(repr([node.op, node.device, inputs, node.dtypes, node.shapes]).encode())
            for name in sorted(node.attrs.keys() - _INCIDENTAL):
                if not name.startswith("_"):
                    digest.update(node.attrs[name].SerializeToString(deterministic=True))
    return digest.hexdigest()[:32]


@functools.cache
def _machine() -> list[Any]:
    processor = platform.processor()
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as lines:
        processor = next((line for line in lines if line.startswith("model name")), processor)
    gpus = map(tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU"))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return [tf.__version__, keras.__version__, _own_source(), processor, cores, list(gpus)]


def _own_source() -> str:
    """Places in a prepared graph hold only for the code that prepared it."""
    digest, root = hashlib.sha256(), os.path.dirname(os.path.dirname(__file__))
    for folder, _, names in sorted(os.walk(root)):
        for name in sorted(name for name in names if name.endswith(".py")):
            with open(os.path.join(folder, name), "rb") as source:
                digest.update(source.read())
    return digest.hexdigest()


def recall(key: str) -> Entry | None:
    return _in_process.get(key)


def load(key: str, folder: str) -> Entry | None:
    path = os.path.join(folder, f"{key}.json")
    try:
        with open(path, encoding="utf-8") as file:
            return _decode(json.load(file))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise UnusableCache(f"{path} could not be read ({error!r:.200}).") from error


def store(key: str, entry: Entry, folder: str | None) -> None:
    _in_process[key] = entry
    if folder is None:
        return
    scratch = None
    try:
        os.makedirs(folder, exist_ok=True)
        descriptor, scratch = tempfile.mkstemp(".tmp", key, folder)
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            json.dump(_encode(entry), file, indent=1)
        os.replace(scratch, os.path.join(folder, f"{key}.json"))
    except OSError as error:
        if scratch is not None:
            with contextlib.suppress(OSError):
                os.remove(scratch)
        raise UnusableCache(f"{folder} could not be written ({error}).") from error


def _encode(entry: Entry) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "plans": [
            {"outside": None if choice is None else sorted(choice), "share": share}
            for choice, share in entry.shares.items()
        ],
        "failed": [{"op": n, "id": o.id, "detail": o.detail} for n, o in entry.failed.items()],
    }


def _decode(record: Any) -> Entry:
    if record["version"] != FORMAT_VERSION:
        raise ValueError(f"its format is version {record['version']}, not {FORMAT_VERSION}")
    shares = {
        None if plan["outside"] is None else frozenset(plan["outside"]): float(plan["share"])
        for plan in record["plans"]
    }
    failed = {int(op["op"]): Obstacle(op["id"], str(op["detail"])) for op in record["failed"]}
    is_known = all(family in FAMILIES for choice in shares for family in choice or ())
    is_sound = all(0 < share < float("inf") for share in shares.values())
    if not is_known or not is_sound or any(o.id not in _LEARNED for o in failed.values()):
        raise ValueError("it holds an unknown plan")
    return Entry(shares, failed)
