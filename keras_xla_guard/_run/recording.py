"""Keeps what a function's first call has taken and made, in case that call turns out to be slow.

Verifying XLA against it spares a second plain run, which would take as long again.
"""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._compat import dry_calls
from keras_xla_guard._trial.history import Signature
from keras_xla_guard._trial.snapshot import Snapshot, contents_of, with_contents

# The call has to copy each variable that it writes.
_MOST_BYTES = 32 << 20


class Recording:
    def __init__(
        self, signature: Signature, inputs: list[tf.Tensor], dtypes: dict[int, tf.DType]
    ) -> None:
        self.signature, self._inputs, self._dtypes = signature, inputs, dtypes
        self._before = contents_of(inputs, dtypes)
        self._outcome: tuple[list[tf.Tensor], dict[int, tf.Tensor]] | None = None

    @classmethod
    def start(cls, signature: Signature, inputs: list[tf.Tensor]) -> Recording | None:
        """None if the variables are too large, or if some are not known to be variables."""
        specs = {
            i: dry_calls.variable_spec(t) for i, t in enumerate(inputs) if t.dtype == tf.resource
        }
        known = {i: spec for i, spec in specs.items() if spec and spec.shape.is_fully_defined()}
        size = sum(spec.shape.num_elements() * spec.dtype.size for spec in known.values())
        if len(known) < len(specs) or size > _MOST_BYTES:
            return None
        try:
            return cls(signature, inputs, {index: spec.dtype for index, spec in known.items()})
        except tf.errors.OpError:
            return None  # The call itself is about to give a variable its first value.

    def finish(self, outputs: list[tf.Tensor]) -> None:
        self._outcome = list(outputs), contents_of(self._inputs, self._dtypes)

    def snapshot(self) -> Snapshot:
        return Snapshot(
            self.signature, with_contents(self._inputs, self._before), (), self._outcome
        )
