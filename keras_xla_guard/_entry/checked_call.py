"""A trace of a transparent model's `call` that nobody asked for, held to the eager call."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from keras_xla_guard._compat import keras_calls, tf_internals
from keras_xla_guard._compat.function_hooks import TracedFunction
from keras_xla_guard._entry.traced_call import MODEL_CALL, StaysEager, Tensors, TracedCall
from keras_xla_guard._graph.handles import assign, read
from keras_xla_guard._graph.ir import BRANCHES
from keras_xla_guard._graph.variables import written_variables
from keras_xla_guard._keras.bindings import Bindings
from keras_xla_guard._keras.transparency import Opaque
from keras_xla_guard._runtime.guarded_function import HeldBackCall
from keras_xla_guard._runtime.trace import Trace
from keras_xla_guard._schedule.spot_checks import SpotChecks
from keras_xla_guard._trial.comparison import Digest, Precision, disagreements
from keras_xla_guard._trial.copies import Copies, digests_of_a_call
from keras_xla_guard._trial.whole_step import can_be_replayed

_MOST_SHAPES = 4096
UNDER_A_TAPE = (
    "With several results, an added loss, a branch, or a nested or persistent tape, a trace would "
    "give zeros for the gradients that are None."
)


class CheckedCall:
    def __init__(self, traced: TracedCall, is_recorded: bool) -> None:
        """Raises `StaysEager` where the trace's graph shows that it would differ."""
        self.traced = traced
        self._trace = Trace(TracedFunction.of(self.traced.concrete), is_as_written=True)
        self._is_recorded, graph = is_recorded, self._trace.graph
        self._refuse_what_would_differ()
        try:
            frames = (f for node in graph.walk() for f in node.origin.frames_below(MODEL_CALL))
            self.bindings = Bindings(traced.layers[0], frames)
        except Opaque as reason:
            raise StaysEager(f"It {reason}.") from None
        count, written = len(self._trace.function.graph.inputs), written_variables(graph)
        self._written = {place: dtype for place, dtype in written.items() if place < count}
        self._captured = self.traced.concrete.captured_inputs
        self._checked: set[Any] = set()
        self._spot_checks, self._start = SpotChecks(), time.perf_counter()
        self._calls = self._next_look = 0

    def _refuse_what_would_differ(self) -> None:
        nodes = list(self._trace.graph.walk())
        if self._trace.scan.seeded_ops:
            drawn = (node.origin.layer for node in nodes if node.op.startswith("StatelessRandom"))
            reason = "It draws from tf.random, which has other seeds in a trace."
            raise StaysEager(reason, next(drawn, ""))
        if not can_be_replayed(self._trace.graph):
            raise StaysEager("A layer has a side effect, such as a print or a Python callback.")
        if not all(type(each) is tf.TensorSpec for each in _result_specs(self.traced)):
            raise StaysEager("It has a ragged or sparse result.")
        if self.traced.touches_its_inputs:
            raise StaysEager("It returns one of its inputs, or leaves a mask on one.")
        has_a_branch = any(node.op in BRANCHES for node in nodes)
        if self._is_recorded and (has_a_branch or self.traced.float_results > 1):
            raise StaysEager(UNDER_A_TAPE)

    def is_due_for_a_check(self, shapes: Any) -> bool:
        """True for each new shape, and then for ever fewer calls. Ask it once for each call."""
        self._calls += 1
        if shapes not in self._checked:
            return True
        if self._calls < self._next_look:
            return False
        wait = self._spot_checks.steps_to_wait(self._calls, time.perf_counter() - self._start)
        self._next_look = self._calls + wait
        return not wait

    def meets_second_gradients(self, tensors: Tensors) -> bool:
        variables = self.traced.concrete.variables
        return self._is_recorded and keras_calls.may_take_second_gradients(tensors, variables)

    def start_check(self, tensors: Tensors, shapes: Any) -> Callable[[Any], None]:
        """Comes before an eager call. What it returns takes that call's outputs, and raises
        `StaysEager` unless the trace gives the same, and changes its variables alike.
        """
        start, inputs = time.perf_counter(), tensors + self._captured
        with tf_internals.unobserved():
            copies = Copies(inputs, self._written)

        def compare(outputs: Any) -> None:
            if _described(outputs) != _described(self.traced.outputs):
                raise StaysEager("Its trace returns something else than its eager call.")
            results = self.traced.results(outputs)
            expected = digests_of_a_call(results, inputs, self._written, copies.before)
            try:
                actual = self._trace.function.call(copies.inputs)[: len(results)]
            except tf.errors.OpError as error:
                raise StaysEager(f"Its trace raises {type(error).__name__}.") from None
            if not self._agree(results, expected, actual, copies):
                raise StaysEager("Its trace gives other results than its eager call.")
            if shapes in self._checked:
                self._spot_checks.record(self._calls, time.perf_counter() - start, False)
            if len(self._checked) >= _MOST_SHAPES:
                self._checked.clear()
            self._checked.add(shapes)

        return compare

    def _agree(
        self, results: Tensors, expected: list[Digest], actual: Tensors, copies: Copies
    ) -> bool:
        """The eager call cannot be repeated with other rounding, so only the tolerance counts."""
        if [each.shape for each in results] != [each.shape for each in actual]:
            return False
        if self._trace.has_unseeded_streams:
            return True  # No two of its calls give the same numbers.
        device = results[0].device if results else ""
        precision = Precision.lowest_in(self._trace.graph.walk(), device)
        return not disagreements(expected, copies.digests(actual), precision)

    def run(self, tensors: Tensors, eager: Callable[[], Any]) -> Any:
        """A call that XLA holds back, or that raises, is made eagerly from the same state."""
        inputs, before = tensors + self._captured, {}
        if self._written:
            with tf_internals.unobserved():
                before = {i: read(inputs[i], dtype) for i, dtype in self._written.items()}
        with contextlib.suppress(HeldBackCall, tf.errors.OpError):
            return self.traced(tensors)
        for place, content in before.items():
            assign(inputs[place], content)
        return eager()


def refuse_to_lose_cudnn(traced: TracedCall) -> None:
    """A trace that a tape splits in two has no implementation but the one that was traced."""
    if Trace(TracedFunction.of(traced.concrete), is_as_written=True).selects_implementations:
        raise StaysEager("Under a tape, the trace of a Keras 2 recurrent layer would lose cuDNN.")


def _result_specs(traced: TracedCall) -> list[tf.TypeSpec]:
    return [tf.type_spec_from_value(each) for each in traced.results(traced.outputs)]


def _described(outputs: Any) -> str:
    """The nesting and types of a call's outputs, and what Keras has attached to them."""

    def describe(leaf: Any) -> Any:
        attached = [
            name for name in keras_calls.ATTACHMENTS if getattr(leaf, name, None) is not None
        ]
        return (leaf.dtype.name, *attached) if isinstance(leaf, tf.Tensor) else leaf

    keys = list(outputs) if isinstance(outputs, Mapping) else None
    return repr((keys, tf.nest.map_structure(describe, outputs)))
