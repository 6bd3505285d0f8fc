"""The ops behind a finding, and the inputs on which they showed it."""

from __future__ import annotations

import dataclasses
import pathlib
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from keras_xla_guard._graph.evaluate import byte_size
from keras_xla_guard._graph.ir import Node, Value
from keras_xla_guard._reproduce.examples import Unkept, smallest_example
from keras_xla_guard._reproduce.script import write_script
from keras_xla_guard._reproduce.subject import Subject

# A report holds its evidence for good, so it keeps no more than this of an input.
_MOST_KEPT_BYTES = 4 << 20


@dataclasses.dataclass(frozen=True, eq=False)
class Evidence:
    # In the order in which they run. The last is the one at fault.
    nodes: tuple[Node, ...]
    # What `as_kept` has made of those inputs that a trial has seen.
    inputs: Mapping[Value, Any] = dataclasses.field(default_factory=dict)
    # Whether XLA fails to compile them, as opposed to giving other results.
    is_refusal: bool = False

    def write(self, folder: pathlib.Path, number: int) -> pathlib.Path:
        subject = Subject.of(self.nodes, self.inputs)
        example = smallest_example(subject, self.inputs, self.is_refusal)
        return write_script(subject, example, folder / f"{number}_{self.nodes[-1].op}.py")

    def __reduce__(self) -> tuple[Any, ...]:
        # It holds the user's data and graphs of this process, so a stored report goes without.
        return type(None), ()


def as_kept(tensor: tf.Tensor) -> Any:
    """An array. Only the shape of a large tensor, and nothing of a variable."""
    if tensor.dtype == tf.resource:
        return None
    is_kept = tensor.dtype != tf.variant and byte_size(tensor) <= _MOST_KEPT_BYTES
    return tensor.numpy() if is_kept else Unkept(tuple(tensor.shape))
