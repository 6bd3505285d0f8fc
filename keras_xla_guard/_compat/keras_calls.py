"""The private names by which Keras passes things around in one call of a model."""

from __future__ import annotations

import contextlib
import functools
import importlib
import random
import traceback
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from keras_xla_guard._compat import keras_adapters, tf_internals

_PLAIN = (type(None), bool, str)
# What a layer leaves on its results, for later layers and for losses.
LOGITS = "_keras_logits"
ATTACHMENTS = ("_keras_mask", LOGITS)


def has_attachments(tensor: Any) -> bool:
    return any(getattr(tensor, name, None) is not None for name in ATTACHMENTS)


class Calls:
    """For the models of one version of Keras."""

    def __init__(self, is_keras_2: bool) -> None:
        self._is_keras_2 = is_keras_2

    @functools.cached_property
    def _state(self) -> Any:
        if self._is_keras_2:
            return importlib.import_module("tf_keras.src.engine.base_layer_utils")
        return importlib.import_module("keras.src.backend.common.global_state")

    def context(self, model: Any) -> Hashable | None:
        """What its layers inherit in this call, such as `training`.

        None if that is no plain value, or if the call is not just the script's own `model(x)`.
        """
        if self._is_keras_2:
            context = self._state.call_context()
            is_the_scripts = context.layer is model and type(context.training) in _PLAIN
            return (context.training,) if is_the_scripts else None
        get = self._state.get_global_attribute
        context = get("current_call_ctx")
        if context is None or context.entry_layer is not model or get("stateless_scope"):
            return None
        scope = get("autocast_scope")
        inherited = [each for each in vars(context).items() if each[0] != "entry_layer"]
        if not all(type(value) in _PLAIN for _, value in inherited):
            return None
        return *inherited, scope and scope.dtype

    @contextlib.contextmanager
    def keeping_the_context(self) -> Iterator[None]:
        """In Keras 3, a layer leaves its own `training` behind for the next."""
        context = None if self._is_keras_2 else self._state.get_global_attribute("current_call_ctx")
        before = dict(vars(context)) if context else {}
        try:
            yield
        finally:
            if context:
                vars(context).clear()
                vars(context).update(before)

    def losses_of(self, layer: Any) -> list[Any]:
        """The list itself, to which `add_loss` has added in this call."""
        return layer._eager_losses if self._is_keras_2 else layer._losses

    def add_loss(self, layer: Any, loss: Any) -> None:
        self.losses_of(layer).append(loss)
        if not self._is_keras_2:
            layer._loss_ids.add(id(loss))

    def python_generators(self) -> list[Any]:
        """Their states. A few of Keras's layers draw from these, and Keras 2 has one of its own."""
        _, numbers, *place = np.random.get_state()
        states = [random.getstate(), numbers.tobytes(), place]
        if self._is_keras_2:
            seeds = importlib.import_module("tf_keras.src.backend")._SEED_GENERATOR
            states.append(getattr(seeds, "generator", random).getstate())
        return states


def is_recorded() -> bool:
    """Whether a tape may be watching."""
    return tf_internals.record.could_possibly_record()


def runtime_settings() -> Hashable:
    """What TensorFlow's Python reads as it makes an op, and a trace therefore fixes."""
    is_seeded = tf_internals.global_seed() is not None
    return is_recorded(), is_seeded, tf_internals.device_scope(), tf_internals.is_deterministic()


def may_take_second_gradients(tensors: list[Any], variables: Any = ()) -> bool:
    """Whether nested or persistent tapes watch those, once the `variables` have been read."""
    gradients_util, resource_variable_ops = (
        importlib.import_module(f"tensorflow.python.ops.{name}")
        for name in ("gradients_util", "resource_variable_ops")
    )
    for variable in variables:
        resource_variable_ops.variable_accessed(variable)
    kinds = gradients_util.PossibleTapeGradientTypes([*tensors, *(v.handle for v in variables)])
    return kinds == gradients_util.POSSIBLE_GRADIENT_TYPES_HIGHER_ORDER


def layers_of(model: Any) -> list[Any]:
    return list(model._flatten_layers())


def layer_that_raised(error: BaseException) -> Any:
    """The innermost that was being called, if the traceback still shows one."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    selves = (frame.f_locals.get("self") for frame in reversed(frames))
    return next((each for each in selves if isinstance(each, keras_adapters.layer_types())), None)
