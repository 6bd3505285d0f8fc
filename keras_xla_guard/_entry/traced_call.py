"""One trace of a model's `call`, which gives the script all that the eager call would."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from keras_xla_guard._compat import keras_calls, tf_internals
from keras_xla_guard._faults import let_through

Tensors = list[tf.Tensor]
# The function that is traced, as it shows on the stack of an op.
MODEL_CALL = "model_call"
_ACTIVATIONS = {"Softmax": tf.nn.softmax, "Sigmoid": tf.sigmoid}


class StaysEager(Exception):
    """The message says why."""

    def __init__(self, reason: str, layer: str = "") -> None:
        super().__init__(reason)
        self.layer = layer


class TracedCall:
    def __init__(
        self,
        call: Callable[[Tensors], Any],
        layers: list[Any],
        calls: keras_calls.Calls,
        specs: list[tf.TensorSpec],
        attach: Callable[[Any], object],
        autograph: bool,
    ) -> None:
        """Traces `call`, which takes the tensors among the arguments. Raises `StaysEager`."""
        self.layers, self._calls = layers, calls
        self.shapes = tuple(tuple(each.shape) for each in specs)
        self._with_losses: list[Any] = []

        def model_call(*tensors: tf.Tensor) -> list[Any]:
            with calls.keeping_the_context(), self._taking_losses() as losses:
                self.outputs = call(list(tensors))
            self._leaves = tf.nest.flatten(self.outputs)
            self._places = [place for place, each in enumerate(self._leaves) if tf.is_tensor(each)]
            self._attached = [
                (place, name)
                for place in self._places
                for name in keras_calls.ATTACHMENTS
                if tf.is_tensor(getattr(self._leaves[place], name, None))
            ]
            self.touches_its_inputs = any(
                keras_calls.has_attachments(each) or id(each) in map(id, self._leaves)
                for each in tensors
            )
            return self.results(self.outputs) + losses

        tf_internals.hide_from_autograph(model_call)
        self._function = tf.function(model_call, input_signature=specs, autograph=autograph)
        attach(self._function)
        try:
            self.concrete = self._function.get_concrete_function()
        except Exception as error:
            let_through(error)
            layer = keras_calls.layer_that_raised(error)
            reason = f"It raises {type(error).__name__} when traced."
            raise StaysEager(reason, layer.name if layer else "") from None

    @contextlib.contextmanager
    def _taking_losses(self) -> Iterator[list[Any]]:
        """Moves what `add_loss` adds meanwhile from the layers into the list."""
        lists = [self._calls.losses_of(layer) for layer in self.layers]
        counts, losses = list(map(len, lists)), list[Any]()
        try:
            yield losses
        finally:
            self._with_losses = []
            for layer, own, count in zip(self.layers, lists, counts, strict=True):
                losses += own[count:]
                self._with_losses += [layer] * (len(own) - count)
                del own[count:]

    def results(self, outputs: Any) -> list[Any]:
        """The tensors among a call's `outputs`, and then what layers have attached to them."""
        leaves = tf.nest.flatten(outputs)
        attached = [getattr(leaves[place], name) for place, name in self._attached]
        return [leaves[place] for place in self._places] + attached

    @property
    def float_results(self) -> int:
        """How many outputs and added losses a tape could start from."""
        floats = [place for place in self._places if self._leaves[place].dtype.is_floating]
        logits = [place for place, name in self._attached if name == keras_calls.LOGITS]
        return len(floats) + len(logits) - len(self._activations) + len(self._with_losses)

    @functools.cached_property
    def _activations(self) -> dict[int, Callable[[tf.Tensor], tf.Tensor]]:
        """By place, the op that makes an output from the logits that are attached to it."""
        leaves = {i: self._leaves[i] for i, name in self._attached if name == keras_calls.LOGITS}
        return {
            place: _ACTIVATIONS[leaf.op.type]
            for place, leaf in leaves.items()
            if leaf.op.type in _ACTIVATIONS
            and leaf.op.inputs[0] is getattr(leaf, keras_calls.LOGITS)
        }

    def __call__(self, tensors: Tensors) -> Any:
        results, leaves = iter(self._function(*tensors)), list(self._leaves)
        for place in self._places:
            leaves[place] = next(results)
        attached = [(place, name, next(results)) for place, name in self._attached]
        if keras_calls.is_recorded():
            # A tape has to see that an output follows from its logits.
            for place, name, value in attached:
                if name == keras_calls.LOGITS and place in self._activations:
                    leaves[place] = self._activations[place](value)
        for place, name, value in attached:
            setattr(leaves[place], name, value)
        for layer, loss in zip(self._with_losses, results, strict=True):
            self._calls.add_loss(layer, loss)
        return tf.nest.pack_sequence_as(self.outputs, leaves)
