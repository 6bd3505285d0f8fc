"""The situations in which the guard changes nothing."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from keras_xla_guard._compat import keras_adapters, tf_internals
from keras_xla_guard._trace.strategies import strategies_of


def unsupported_situation(model: Any = None, traced: Any = None) -> str:
    """Why the guard does not apply to a model or a traced graph, or else ""."""
    backend = "tensorflow" if model is None else keras_adapters.adapter_for(model).backend()
    if backend != "tensorflow":
        return f"Keras runs on {backend}, and the guard is for TensorFlow."
    if tf_internals.MISSING:
        return (
            f"TensorFlow {tf.__version__} has moved something that the guard needs "
            f"({tf_internals.MISSING}). A newer keras-xla-guard may support it."
        )
    if model is not None and (model.run_eagerly or tf.config.functions_run_eagerly()):
        return "The model runs eagerly, so there is no graph to compile."
    strategies = [getattr(model, "distribute_strategy", None) or tf.distribute.get_strategy()]
    if traced is not None:
        strategies += [getattr(v, "distribute_strategy", None) for v in traced.variables]
    kinds = [type(strategy) for strategy in strategies if strategy is not None]
    for kind in (*kinds, *(() if traced is None else strategies_of(traced))):
        if not tf_internals.KNOWN_STRATEGIES.intersection(each.__name__ for each in kind.__mro__):
            name = kind.__name__
            is_tpu = "TPU" in name
            return "A TPU always runs XLA." if is_tpu else f"The guard does not handle {name}."
    return "A TPU always runs XLA." if "TPU" in tf_internals.device_scope() else ""
