"""Counts the kernels that optimized HLO launches. It needs neither TensorFlow nor JAX."""

from __future__ import annotations

import collections
import re

_FREE = {"add-dependency", "after-all", "async-done", "bitcast", "constant", "copy-done"}
_FREE |= {"get-tuple-element", "opt-barrier", "parameter", "tuple"}
_COMPUTATION = re.compile(r"^(ENTRY )?(%\S+) .*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_OP = re.compile(r" ([a-z][a-z-]*)\(")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
Counts = collections.Counter[str]


def count(hlo: str) -> Counts:
    """Has the keys "launches", "library" for those of cuBLAS and cuDNN, and "open loops".

    A loop counts once for each iteration. An open one, whose number of iterations XLA does not
    know, makes the host wait in each. It is taken to run as often as the longest known loop, as a
    gradient's loop does. A conditional counts as its longest branch.
    """
    longest = max(map(int, _TRIPS.findall(hlo)), default=1)
    bodies = {"ENTRY" if is_entry else n: text for is_entry, n, text in _COMPUTATION.findall(hlo)}

    def within(name: str) -> Counts:
        return sum(map(of_instruction, bodies[name].splitlines()), Counts())

    def of_instruction(line: str) -> Counts:
        op = match[1] if (match := _OP.search(line)) else "constant"
        called = {each: within(each) for each in _called(op, line) if each in bodies}
        if op == "while":
            known = _TRIPS.search(line)
            turn = (
                called[re.findall(r"body=(%[\w.-]+)", line)[0]]
                if known
                else sum(called.values(), Counts())
            )
            repeats = (int(known[1]) if known else longest) - 1
            later = Counts({key: repeats * turn[key] for key in ("launches", "library")})
            return turn + later + Counts({"open loops": not known})
        if called:
            return max(called.values(), key=lambda each: each["launches"])
        return Counts(launches=op not in _FREE, library=op == "custom-call")

    return within("ENTRY")


def _called(op: str, line: str) -> list[str]:
    has_bodies = op in ("while", "conditional", "call", "async-start")
    return re.findall(r"%[\w.-]+", line.partition(" = ")[2]) if has_bodies else []
