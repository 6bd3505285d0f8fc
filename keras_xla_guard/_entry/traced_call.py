"""One trace of a model's `call`, which gives the script all that the eager call would."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from keras_xla_guard._compat import keras_calls, tf_internals
from keras_xla_guard._compat.function_hooks import TracedFunction
from keras_xla_guard._entry.open_sizes import NeedsExactSizes, trace_openly
from keras_xla_guard._faults import let_through
from keras_xla_guard._rewrite.thresholds import find_thresholds
from keras_xla_guard._runtime.trace import Trace
from keras_xla_guard._trial.comparison import Digest, Precision, disagreements
from keras_xla_guard._trial.whole_step import can_be_replayed

Tensors = list[tf.Tensor]


class StaysEager(Exception):
    """The message says why."""


class TracedCall:
    def __init__(
        self,
        call: Callable[[Tensors], Any],
        layers: list[Any],
        calls: keras_calls.Calls,
        specs: list[tf.TensorSpec],
        attach: Callable[[Any], object],
    ) -> None:
        """Traces `call`, which takes the tensors among the arguments. Raises `StaysEager`, or
        `NeedsExactSizes` if some are open.
        """
        self._calls, self.shapes = calls, tuple(tuple(each.shape) for each in specs)
        # The results after the outputs: attributes of the output at a place, and layers' losses.
        self._attached: list[tuple[int, str]] = []
        self._with_losses: list[Any] = []

        def model_call(*tensors: tf.Tensor) -> list[Any]:
            with calls.keeping_the_context(), self._taking_losses(layers) as losses:
                self._outputs = call(list(tensors))
            self._leaves = leaves = tf.nest.flatten(self._outputs)
            self._places = [place for place, each in enumerate(leaves) if tf.is_tensor(each)]
            self._attached = [
                (place, name)
                for place in self._places
                for name in keras_calls.ATTACHMENTS
                if tf.is_tensor(getattr(leaves[place], name, None))
            ]
            attached = [getattr(leaves[place], name) for place, name in self._attached]
            return [*(leaves[place] for place in self._places), *attached, *losses]

        self._function = tf.function(model_call, input_signature=specs, autograph=False)
        attach(self._function)
        self._concrete = self._traced()
        self._trace = Trace(TracedFunction.of(self._concrete))
        self._refuse_what_would_differ()

    @contextlib.contextmanager
    def _taking_losses(self, layers: list[Any]) -> Iterator[list[Any]]:
        """Moves what `add_loss` adds meanwhile from the layers into the list."""
        lists = [self._calls.losses_of(layer) for layer in layers]
        counts, losses = list(map(len, lists)), list[Any]()
        try:
            yield losses
        finally:
            self._with_losses = []
            for layer, own, count in zip(layers, lists, counts, strict=True):
                losses += own[count:]
                self._with_losses += [layer] * (len(own) - count)
                del own[count:]

    def _traced(self) -> Any:
        generators = [random, *filter(None, [self._calls.python_seeds()])]
        states = [each.getstate() for each in generators]
        try:
            if any(None in shape for shape in self.shapes):
                concrete = trace_openly(self._function.get_concrete_function)
            else:
                concrete = self._function.get_concrete_function()
            if states != [each.getstate() for each in generators]:
                raise StaysEager("A layer draws a seed in Python, anew in each call.")
            return concrete
        except (NeedsExactSizes, StaysEager):
            raise
        except Exception as error:
            let_through(error)
            raise StaysEager(
                f"{_culprit(error)} raises {type(error).__name__} when traced."
            ) from None
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.setstate(state)

    def _refuse_what_would_differ(self) -> None:
        graph = self._trace.graph
        drawn = [node for node in graph.walk() if node.op.startswith("StatelessRandom")]
        if self._trace.scan.seeded_ops:
            layer = next((node.origin.layer for node in drawn if node.origin.layer), "")
            who = f"The layer {layer!r}" if layer else "A layer"
            raise StaysEager(f"{who} draws from tf.random, which has other seeds in a trace.")
        if not can_be_replayed(graph):
            raise StaysEager("A layer has a side effect, such as a print or a Python callback.")
        found = find_thresholds(graph)
        if node := next(
            (n for n in graph.walk() if n in found.exact and _may_be_regrouped(n)), None
        ):
            raise StaysEager(
                f"The layer {node.origin.layer!r} rounds or compares a result that a "
                "trace would compute in another order."
            )

    @property
    def writes(self) -> bool:
        """Whether it changes a variable or draws numbers, and so cannot be run twice."""
        return self._trace.writes

    @property
    def keeps_unused_gradients_none(self) -> bool:
        """A trace gives zeros for the weights behind a result that the loss does not use."""
        floats = [place for place in self._places if self._leaves[place].dtype.is_floating]
        return len(floats) + len(self._with_losses) <= 1

    def meets_second_gradients(self, tensors: Tensors) -> bool:
        return keras_calls.may_take_second_gradients(tensors, self._concrete.variables)

    def agrees_with(self, expected: Any, tensors: Tensors) -> bool:
        """With the eager call's outputs: in their types, and if it can be run again in value."""
        leaves = tf.nest.flatten(expected)
        if repr(_described(expected)) != repr(_described(self._outputs)):
            return False
        dense = [place for place in self._places if isinstance(leaves[place], tf.Tensor)]
        if self.writes or len(dense) < len(self._places):
            return all(
                self._leaves[i].shape.is_compatible_with(leaves[i].shape) for i in self._places
            )
        with tf_internals.unobserved():
            actual = self._trace.function.call(tensors + self._concrete.captured_inputs)
        wanted = [Digest.of(leaves[place]) for place in dense]
        device = leaves[dense[0]].device if dense else ""
        precision = Precision.lowest_in(self._trace.graph.walk(), device)
        return not disagreements(wanted, [*map(Digest.of, actual[: len(dense)])], precision)

    def __call__(self, tensors: Tensors) -> Any:
        results, leaves = iter(self._function(*tensors)), list(self._leaves)
        for place in self._places:
            leaves[place] = next(results)
        for place, name in self._attached:
            setattr(leaves[place], name, next(results))
        for layer, loss in zip(self._with_losses, results, strict=True):
            self._calls.add_loss(layer, loss)
        return tf.nest.pack_sequence_as(self._outputs, leaves)


def _may_be_regrouped(node: Any) -> bool:
    """Grappler folds constants that follow one another, and multiplies in place of dividing."""
    arithmetic = ("Add", "AddV2", "Sub", "Mul", "RealDiv")
    follows = any(each.op in arithmetic for each in node.producers)
    return node.op == "RealDiv" or (node.op in arithmetic and follows)


def _described(outputs: Any) -> Any:
    def describe(leaf: Any) -> Any:
        attached = [
            name for name in keras_calls.ATTACHMENTS if getattr(leaf, name, None) is not None
        ]
        return (leaf.dtype.name, *attached) if tf.is_tensor(leaf) else repr(leaf)

    leaves = [describe(each) for each in tf.nest.flatten(outputs)]
    keys = list(outputs) if isinstance(outputs, Mapping) else None
    return tf.nest.is_nested(outputs) and type(outputs), keys, leaves


def _culprit(error: Exception) -> str:
    layer = keras_calls.layer_that_raised(error)
    return f"The layer {layer.name!r}" if layer else "The model"
