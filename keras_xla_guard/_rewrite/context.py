"""What the passes that lower a region are given, and what they leave for later ones."""

from __future__ import annotations

import dataclasses

import numpy as np

from keras_xla_guard._graph.ir import Node, Value


@dataclasses.dataclass(frozen=True)
class FiniteCheck:
    """It always covers what the region writes to variables."""

    # The positions of the results that it covers too.
    results: tuple[int, ...]
    # False if an earlier region has left its results for this one to check.
    trusts_inputs: bool = True
    # The ops that write or make a value in which plain has infinities, each with their sign.
    infinities: frozenset[tuple[Node, int]] = frozenset()


@dataclasses.dataclass(frozen=True)
class Requirements:
    """What a region's form for XLA must do, beyond computing what its plain form does."""

    device_type: str
    # The ops from which padding starts.
    padded: frozenset[Node] = frozenset()
    # Ops that XLA gets as they are.
    unrewritten: frozenset[Node] = frozenset()
    # Whether the script's own assertions go unchecked, as in stock XLA.
    drops_assertions: bool = False
    # Whether it takes the flag of the region before it, and writes nothing if that one is down.
    takes_flag: bool = False
    finite: FiniteCheck | None = None
    # Without a finite check: whether a NaN in a loop's condition still ends that loop.
    ends_loops_at_nan: bool = False
    # Whether patterns of several ops are replaced for speed alone.
    uses_speed_passes: bool = False
    # Cuts every loop short, so that it can be judged by its body.
    most_iterations: int | None = None


@dataclasses.dataclass
class Context:
    requirements: Requirements
    # The arguments that XLA compiles in.
    constants: set[Node] = dataclasses.field(default_factory=set)
    # The vectors of numbers that it takes as arguments, after those of the plain form.
    parameters: list[np.ndarray] = dataclasses.field(default_factory=list)
    # The op behind each check, in the order of their numbers.
    check_owners: list[Node] = dataclasses.field(default_factory=list)
    # The ops that a speed pass has replaced, each with the id of its finding.
    sped_up: list[tuple[Node, str]] = dataclasses.field(default_factory=list)
    # Whether every check has passed. None if no check can fail once a trial has passed.
    passed: Value | None = None
