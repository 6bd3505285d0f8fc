"""Stand-ins for variables, so that a trial changes nothing."""

from __future__ import annotations

from collections.abc import Mapping

import tensorflow as tf

from keras_xla_guard._build.region import Region
from keras_xla_guard._graph.handles import new_variable, read
from keras_xla_guard._trial.comparison import Digest


class Copies:
    """A function's inputs, with a stand-in for each variable that it writes."""

    def __init__(self, inputs: list[tf.Tensor], written: Mapping[int, tf.DType]) -> None:
        self._dtypes = written
        # While these are held, XLA cannot reuse their memory, or spoil it if it runs out.
        self.before = {index: read(inputs[index], dtype) for index, dtype in written.items()}
        self.inputs = list(inputs)
        for index, content in self.before.items():
            self.inputs[index] = new_variable(content, inputs[index].device)

    @classmethod
    def for_region(cls, region: Region, inputs: list[tf.Tensor]) -> Copies:
        return cls(inputs, {index: region.variable_dtypes[index] for index in region.written})

    def after(self, index: int) -> tf.Tensor:
        return read(self.inputs[index], self._dtypes[index])

    def digests(self, outputs: list[tf.Tensor]) -> list[Digest]:
        """Those of `outputs`, and then of the change in each variable."""
        changes = [Digest.of(self.after(index), old) for index, old in self.before.items()]
        return [Digest.of(output) for output in outputs] + changes
