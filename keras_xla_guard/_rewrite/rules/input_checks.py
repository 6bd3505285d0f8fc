"""The checks that plain kernels make on their inputs, and that XLA's kernels leave out."""

from __future__ import annotations

import functools

import numpy as np
import tensorflow as tf

from keras_xla_guard._diagnose import hazards
from keras_xla_guard._graph.evaluate import static_value
from keras_xla_guard._graph.ir import Value
from keras_xla_guard._rewrite.registry import Op, Site, require_constant, require_rank, rule
from keras_xla_guard._rewrite.rules._plain import plain_result
from keras_xla_guard._rewrite.templates import Declined, require


def takes_data(site: Site) -> bool:
    """Not so for constants, on which TensorFlow's own checks have passed as the step is planned.

    Shapes count as data: a trial never enters a branch that its batch does not take.
    """
    node = site.node
    return site.obstacle is None and (not node.dtypes or static_value(Value(node)) is None)


def divides_by_data(site: Site) -> bool:
    divisor = static_value(site.node.inputs[1]) if site.node.dtypes[0].is_integer else 1
    return site.obstacle is None and (divisor is None or not np.all(divisor))


def in_range(indices: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
    indices = tf.cast(indices, tf.int64)
    return (indices >= 0) & (indices < tf.cast(sizes, tf.int64))


def _shape(x: tf.Tensor) -> tf.Tensor:
    if x.dtype == tf.resource:
        return tf.raw_ops.VariableShape(input=x, out_type=tf.int64)
    return tf.shape(x, tf.int64)


def _gathered_past_the_end(x: tf.Tensor) -> tf.Tensor:
    return tf.gather(x[None], tf.cast(x, tf.int64))


@functools.cache
def _gathers_zeros(device_type: str) -> bool:
    """For a bad index, a CPU raises and CUDA's kernel gives zeros. A plug-in's GPU may do either,
    so the one in use is asked.
    """
    if device_type != "GPU" or not tf.config.list_logical_devices("GPU"):
        return device_type == "GPU"
    try:
        return plain_result(_gathered_past_the_end, tf.float32, 1.0, device="GPU") == 0
    except tf.errors.OpError:
        return False


def _check_or_zero(op: Op, result: tf.Tensor, is_valid: tf.Tensor, leading: int) -> tf.Tensor:
    if not _gathers_zeros(op.device_type):
        require(is_valid)
        return result
    trailing = tf.ones([tf.rank(result) - tf.rank(is_valid) - leading], tf.int32)
    is_valid = tf.reshape(is_valid, tf.concat([tf.shape(is_valid), trailing], 0))
    return tf.where(is_valid, result, tf.zeros_like(result))


@rule("GatherV2", "Gather", "ResourceGather", finding="", when=takes_data)
def check_gather(op: Op, params: tf.Tensor, indices: tf.Tensor, *given: tf.Tensor) -> tf.Tensor:
    batch_dims = op.attr("batch_dims", 0)
    axis = given[0] if given else batch_dims
    is_valid = in_range(indices, _shape(params)[axis])
    (result,) = op.keep(params, indices, *given)
    if not _gathers_zeros(op.device_type):
        return _check_or_zero(op, result, is_valid, 0)
    axis = require_constant(given[0], "its axis") if given else batch_dims
    axis = axis if axis >= 0 else axis + require_rank(params)
    if batch_dims not in (0, axis):
        require(is_valid)
        return result
    return _check_or_zero(op, result, is_valid, axis - batch_dims)


def _points_in_range(indices: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    if indices.shape.rank == 1 and indices.shape[0] is None:
        raise Declined("the depth of its indices is not known")
    return tf.reduce_all(in_range(indices, shape[: tf.shape(indices)[-1]]), -1)


@rule("GatherNd", "ResourceGatherNd", finding="", when=takes_data)
def check_gather_nd(op: Op, params: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    is_valid = _points_in_range(indices, _shape(params))
    return _check_or_zero(op, op.keep(params, indices)[0], is_valid, 0)


@rule(
    *(f"TensorScatter{kind}" for kind in ("Update", "Add", "Sub", "Max", "Min")),
    *(f"ResourceScatterNd{kind}" for kind in ("Update", "Add", "Sub")),
    *(f"ResourceScatter{kind}" for kind in ("Update", "Add", "Sub", "Mul", "Div", "Max", "Min")),
    "ScatterNd",
    finding="",
    when=takes_data,
)
def check_scatter(op: Op, *inputs: tf.Tensor) -> list[tf.Tensor]:
    """A GPU drops an update with a bad index, as XLA does."""
    if op.device_type != "GPU":
        require(_scatters_in_range(op, *inputs))
        if op.type == "ResourceScatterDiv":
            require(tf.not_equal(inputs[2], 0))
    return op.keep(*inputs)


def _scatters_in_range(op: Op, *inputs: tf.Tensor) -> tf.Tensor:
    if op.type == "ScatterNd":
        return _points_in_range(inputs[0], inputs[2])
    if op.type.startswith(("Tensor", "ResourceScatterNd")):
        return _points_in_range(inputs[1], _shape(inputs[0]))
    return in_range(inputs[1], _shape(inputs[0])[0])


@rule(
    *(f"UnsortedSegment{kind}" for kind in ("Sum", "Prod", "Max", "Min")),
    finding="",
    when=takes_data,
)
def check_segment_ids(op: Op, data: tf.Tensor, ids: tf.Tensor, count: tf.Tensor) -> list[tf.Tensor]:
    if op.type.endswith(("Max", "Min")) and data.dtype.is_floating:
        # With NaN among them, the plain result depends on the order of the rows.
        require(~tf.math.is_nan(data))
    if op.device_type != "GPU":
        require(tf.cast(ids, tf.int64) < tf.cast(count, tf.int64))
    return op.keep(data, ids, count)


@rule("ReverseSequence", finding="", when=takes_data)
def check_lengths(op: Op, x: tf.Tensor, lengths: tf.Tensor) -> list[tf.Tensor]:
    require(in_range(lengths, tf.shape(x)[op.attr("seq_dim")] + 1))
    return op.keep(x, lengths)


@rule(
    *"Div FloorDiv FloorMod Mod TruncateDiv TruncateMod".split(),
    finding="",
    when=divides_by_data,
)
def check_divisor(op: Op, x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor]:
    require(tf.not_equal(y, 0))
    return op.keep(x, y)


@rule("Pow", finding="", when=lambda site: site.node.dtypes[0].is_integer and takes_data(site))
def check_exponent(op: Op, x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor]:
    # XLA looks at the exponent's lowest six bits only.
    require((y >= 0) & (y < 64))
    return op.keep(x, y)


def _has_a_moving_band(site: Site) -> bool:
    return site.obstacle is None and not all(v in site.knowledge for v in site.node.inputs[1:])


@rule("MatrixBandPart", finding="", when=_has_a_moving_band)
def check_band(op: Op, x: tf.Tensor, lower: tf.Tensor, upper: tf.Tensor) -> list[tf.Tensor]:
    require(tf.stack([lower, upper]) <= tf.shape(x, lower.dtype)[-2:])
    return op.keep(x, lower, upper)


@rule("CheckNumerics", "CheckNumericsV2", finding="", when=lambda site: True)
def check_numerics(op: Op, x: tf.Tensor) -> tf.Tensor:
    require(tf.math.is_finite(x))
    return x


def _indexes_a_list(site: Site) -> bool:
    node = site.node
    return not (site.obstacle or node.origin.is_gradient or hazards.grows_an_array(node))


@rule(
    "TensorListGather", "TensorListGetItem", "TensorListSetItem", finding="", when=_indexes_a_list
)
def check_list_index(
    op: Op, items: tf.Tensor, index: tf.Tensor, last: tf.Tensor
) -> list[tf.Tensor]:
    require(in_range(index, tf.raw_ops.TensorListLength(input_handle=items)))
    return op.keep(items, index, last)
