"""Branches, loops, calls, assertions and lists."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from benchmarks.conformance.case import EXACT, case, data, indices, raw

_TABLE, _STATE = data(4, 5), data(4, 5, is_variable=True)
_OPTIONS = {"dtypes": ("float32", "int32"), **EXACT}
_STATEFUL = {**_OPTIONS, "gradient": False}


def _branch(x: Any, score: tf.Tensor) -> tf.Tensor:
    return tf.cond(score > 0, lambda: -x, lambda: tf.reverse(x, [0]))


def _switch(x: Any, index: tf.Tensor) -> tf.Tensor:
    return tf.switch_case(index, [lambda: -x, lambda: tf.reverse(x, [0]), lambda: x + x])


def _loop(x: Any, count: tf.Tensor) -> tf.Tensor:
    start = (0, tf.ones(x.shape, x.dtype))
    return tf.while_loop(
        lambda step, _: step < count,
        lambda step, y: (step + 1, y * x),
        start,
        maximum_iterations=4,
    )[1]


def _array(x: tf.Tensor, place: tf.Tensor) -> list[tf.Tensor]:
    items = tf.TensorArray(x.dtype, 4, element_shape=[5]).unstack(x)
    items = items.write(place, -items.read(0))
    return [tf.square(items.stack()), raw("TensorListLength")(items.flow)]


def _asserted(x: tf.Tensor) -> tf.Tensor:
    with tf.control_dependencies([raw("Assert")(tf.reduce_all(x < 50), [x])]):
        return -x


def _on_a_list(use: Callable[[tf.TensorArray, tf.Tensor], Any]) -> Callable[..., Any]:
    return lambda x: use(tf.TensorArray(x.dtype, 4, infer_shape=False), x)


CASES = [
    case("StatelessIf", _branch, _TABLE, data(), **_OPTIONS),
    case("If", _branch, _STATE, data(), **_STATEFUL),
    case("StatelessCase", _switch, _TABLE, indices(below=3), **_OPTIONS),
    case("Case", _switch, _STATE, indices(below=3), **_STATEFUL),
    case(
        "StatelessWhile EmptyTensorList TensorListPushBack TensorListPopBack",
        *(_loop, _TABLE, indices(below=4)),
        dtypes=("float32", "int32"),
    ),
    case("While", _loop, _STATE, indices(below=4), dtypes=("float32",), gradient=False),
    case("PartitionedCall", lambda x: tf.function(tf.negative)(x), _TABLE, **_OPTIONS),
    case("StatefulPartitionedCall", lambda v: tf.function(lambda: -v)(), _STATE, **_STATEFUL),
    case("Assert NoOp", _asserted, _TABLE, **_OPTIONS),
    case("ToBool", raw("ToBool"), data(), dtypes=("float32", "float64", "int32", "uint8", "bool")),
    case(
        "TensorListFromTensor TensorListGetItem TensorListSetItem TensorListStack TensorListLength "
        "TensorListReserve TensorListElementShape",
        *(_array, _TABLE, indices(below=4)),
        **_OPTIONS,
    ),
    case(
        "TensorListGather",
        _on_a_list(lambda items, x: items.unstack(x).gather([2])),
        _TABLE,
        **_STATEFUL,
    ),
    case(
        "TensorListSplit TensorListConcatV2",
        _on_a_list(lambda items, x: items.split(x, [1] * 4).concat()),
        _TABLE,
        **_STATEFUL,
    ),
]
