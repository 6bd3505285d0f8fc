"""Keeps what was decided for a graph between processes, as one JSON file in a folder."""

from __future__ import annotations

import json
import math
import os
import pathlib
from typing import Any

from keras_xla_guard._cache.files import write_atomically
from keras_xla_guard._choose.autotuner import Search
from keras_xla_guard._choose.choice import PLAIN, Choice, Family
from keras_xla_guard._choose.memory import LEARNED, Entry
from keras_xla_guard._diagnose.obstacles import Obstacle

# A file's name depends on the guard's source, so one of an earlier format is never opened.
FORMAT_VERSION = 2


class UnusableCache(Exception):
    """Its message is a sentence for the user."""


def load(key: str, folder: str) -> Entry | None:
    path = os.path.join(folder, f"{key}.json")
    try:
        with open(path, "rb") as file:
            return _decode(json.load(file))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, TypeError, RecursionError, OverflowError) as error:
        raise UnusableCache(f"{path} could not be read ({error!r:.200}).") from error


def save(key: str, entry: Entry, folder: str) -> None:
    try:
        write_atomically(
            pathlib.Path(folder, f"{key}.json"), json.dumps(_encode(entry), indent=1).encode()
        )
    except OSError as error:
        raise UnusableCache(
            f"{folder} could not be written ({error.strerror or error})."
        ) from error


def _encode(entry: Entry) -> dict[str, Any]:
    search = entry.search
    return {
        "version": FORMAT_VERSION,
        "compiled": [[_encode_choice(c), sorted(each)] for c, each in entry.compiled.items()],
        "verified": sorted(entry.verified),
        "search": search
        and {
            "first_guess": _encode_choice(search.first_guess),
            "untried": [family.value for family in search.untried],
            "times": [[_encode_choice(choice), time] for choice, time in search.times.items()],
            "unusable": [_encode_choice(choice) for choice in search.unusable],
            "merged_shares": [[_encode_choice(c), x] for c, x in search.merged_shares.items()],
        },
        "failed": [{"op": n, "id": o.id, "detail": o.detail} for n, o in entry.failed.items()],
    }


def _encode_choice(choice: Choice) -> list[str] | None:
    return sorted(family.value for family in choice.families) if choice.uses_xla else None


def _decode(record: Any) -> Entry:
    failed = {int(op["op"]): Obstacle(op["id"], str(op["detail"])) for op in record["failed"]}
    if any(obstacle.id not in LEARNED for obstacle in failed.values()):
        raise ValueError("it holds an unknown finding")
    search = None if record["search"] is None else _decode_search(record["search"])
    compiled = {
        _decode_choice(choice): frozenset(tuple(map(tuple, each)) for each in signatures)
        for choice, signatures in record["compiled"]
    }
    return Entry(search, failed, compiled, frozenset(map(str, record["verified"])))


def _decode_search(record: Any) -> Search:
    times = {_decode_choice(choice): float(time) for choice, time in record["times"]}
    shares = {_decode_choice(choice): float(x) for choice, x in record["merged_shares"]}
    if not all(0 < time < math.inf for time in (*times.values(), *shares.values())):
        raise ValueError("it holds an impossible time")
    untried, unusable = map(Family, record["untried"]), map(_decode_choice, record["unusable"])
    first_guess = _decode_choice(record["first_guess"])
    return Search(first_guess, tuple(untried), times, frozenset(unusable), shares)


def _decode_choice(record: Any) -> Choice:
    return PLAIN if record is None else Choice(frozenset(map(Family, record)))
