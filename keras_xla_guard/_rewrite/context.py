"""What the passes that lower a region are given, and what they leave for later ones."""

from __future__ import annotations

import dataclasses

from keras_xla_guard._graph.ir import Node, Value


@dataclasses.dataclass(frozen=True)
class Requirements:
    """What a region's form for XLA must do, beyond computing what its plain form does."""

    device_type: str
    # The ops from which padding starts.
    padded: frozenset[Node] = frozenset()
    # Ops that XLA gets as they are.
    unrewritten: frozenset[Node] = frozenset()
    # Whether it takes the flag of the region before it, and writes nothing if that one is down.
    takes_flag: bool = False


@dataclasses.dataclass
class Context:
    requirements: Requirements
    # The arguments that XLA compiles in.
    constants: set[Node] = dataclasses.field(default_factory=set)
    # The op behind each check, in the order of their numbers.
    check_owners: list[Node] = dataclasses.field(default_factory=list)
    # Whether every check has passed. None if no check can fail once a trial has passed.
    passed: Value | None = None
