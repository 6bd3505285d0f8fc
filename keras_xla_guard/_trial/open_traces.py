"""Holds a trace with open sizes to one that was made for the exact shapes."""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard._compat import tf_internals
from keras_xla_guard._graph.ir import Graph, Value, written_handles
from keras_xla_guard._graph.variables import variable_dtypes
from keras_xla_guard._trial.comparison import Precision
from keras_xla_guard._trial.copies import try_out
from keras_xla_guard._trial.reference import Reference


def traces_agree(
    graph: Graph,
    exact: str,
    opened: str,
    inputs: list[tf.Tensor],
    extra: list[tf.Tensor],
    places: list[int],
    device: str,
) -> bool:
    """Both are registered functions. `exact` computes `graph`, and takes `inputs`. `opened` takes
    those at `places` among them and the `extra` ones. Neither changes a variable here.
    """
    dtypes, written = variable_dtypes(graph), written_handles(graph.nodes)
    call, other = (
        tf_internals.function_caller(name, len(graph.results), True) for name in (exact, opened)
    )
    reference = Reference(
        lambda given, optimized: call(given),
        graph,
        dtypes,
        [index for index in dtypes if Value(graph.args[index]) in written and dtypes[index]],
        constants=(),
        precision=Precision.lowest_in(graph.walk(), device),
    )
    _, actual = try_out(
        lambda given: other(list(map((given + extra).__getitem__, places))),
        inputs,
        reference.written_dtypes,
    )
    return not reference.suspects(inputs, reference.digests(inputs), actual)
