"""Stand-ins for variables, so that a trial changes nothing."""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._build.region import Region
from keras_xla_guard._compat import tf_internals


def read(handle: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    with tf.device(handle.device):
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)


def new_variable(content: tf.Tensor, device: str) -> tf.Tensor:
    """It shares the memory of `content` until something writes to it."""
    with tf.device(device):
        handle = tf.raw_ops.VarHandleOp(
            dtype=content.dtype, shape=content.shape, shared_name=tf_internals.anonymous_name()
        )
        tf.raw_ops.AssignVariableOp(resource=handle, value=content)
    return handle


class Copies:
    """A region's inputs, with a stand-in for each variable that it writes."""

    def __init__(self, region: Region, inputs: list[tf.Tensor]) -> None:
        self._region = region
        self.inputs = list(inputs)
        self.before = {i: read(inputs[i], region.variable_dtypes[i]) for i in region.written}
        # One variable passed twice must stay one variable.
        copies = {
            id(inputs[i]): new_variable(old, inputs[i].device) for i, old in self.before.items()
        }
        self.inputs = [copies.get(id(tensor), tensor) for tensor in inputs]

    def after(self, index: int) -> tf.Tensor:
        return read(self.inputs[index], self._region.variable_dtypes[index])
