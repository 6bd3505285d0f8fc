"""Takes over a guarded model's `model(x)`, once that pays and where the script cannot tell.

It stands in for the model's `call`. So Keras's `__call__` still converts and checks the inputs,
clears the losses and passes masks on, and the model keeps its class.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
import time
import types
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xla_guard._compat import keras_calls, tf_internals
from keras_xla_guard._entry import functions
from keras_xla_guard._entry.open_sizes import NeedsExactSizes, Shapes, fits, opened
from keras_xla_guard._entry.traced_call import StaysEager, TracedCall
from keras_xla_guard._faults import contain
from keras_xla_guard._keras.layer_state import LayerState
from keras_xla_guard._keras.python_code import HasPythonState
from keras_xla_guard._options import Options
from keras_xla_guard._report.findings import Finding
from keras_xla_guard._runtime.guarded_function import GuardedFunction
from keras_xla_guard._schedule.direct_calls import EagerCalls
from keras_xla_guard._schedule.ledger import LEDGER
from keras_xla_guard._schedule.state import Strategy

_MOST_KINDS = 64
_IMPORTED_AT = time.perf_counter()
_UNDER_A_TAPE = (
    "With several results, an added loss, or a nested or persistent tape, a trace would give zeros "
    "for the gradients that are None."
)


@dataclasses.dataclass
class _Kind:
    """The calls that differ only in the sizes and values of their tensors."""

    eager: EagerCalls
    is_recorded: bool
    seen: Shapes | None = None
    traces: list[TracedCall] = dataclasses.field(default_factory=list)
    # Where the code needs its sizes, each shape has to earn its own trace.
    by_shapes: dict[Shapes, EagerCalls] | None = None
    stays_eager: bool = False


class _Irregular(Exception):
    """An argument is something that a trace could not take as the eager call does."""


def guarded_call(model: Any, guard: GuardedFunction) -> Any:
    """What stands in for `call` on this one model."""
    calls = _DirectCalls(model, guard)

    def choose(self: Any, args: Any, kwargs: Any) -> Callable[..., Any]:
        try:
            if tf.executing_eagerly() and (run := calls.prepare(self, args, kwargs)):
                return lambda *args, **kwargs: run()
        except Exception as error:
            calls.is_off = True
            contain(error, guard.note)
        return types.MethodType(type(self).call, self)

    # Where AutoGraph would convert the model's own method, it converts this one, and so that too.
    @functools.wraps(type(model).call)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return choose(self, args, kwargs)(*args, **kwargs)

    tf_internals.hide_from_autograph(choose)
    call.is_guards = True  # type: ignore[attr-defined]
    return types.MethodType(call, model)


class _DirectCalls:
    def __init__(self, model: Any, guard: GuardedFunction) -> None:
        self._calls, self._guard, self.is_off = keras_calls.Calls(model), guard, False
        self._kinds: dict[Hashable, _Kind] = {}
        self._state: LayerState | None = None
        self._lock = threading.RLock()

    def prepare(self, model: Any, args: Any, kwargs: Any) -> Callable[[], Any] | None:
        """The call to make, or None for the model's own."""
        context, tensors, inherited = self._calls.context(model), list[tf.Tensor](), list[Any]()
        if self.is_off or context is None or self._guard.options.is_off or not _is_ordinary():
            return None
        try:
            key = (
                (_described(context, inherited), _described((args, kwargs), tensors)),
                keras_calls.is_recorded(),
                tf_internals.global_seed() is None,
            )
        except _Irregular:
            return None
        if key not in self._kinds and len(self._kinds) >= _MOST_KINDS:
            self._kinds = {key: each for key, each in self._kinds.items() if each.traces}
        kind = self._kinds.get(key)
        kind = kind or self._kinds.setdefault(
            key, _Kind(EagerCalls.of_a_model(len(keras_calls.layers_of(model))), key[1])
        )
        if kind.stays_eager or inherited:
            return None
        shapes = tuple(map(tf_internals.shape_tuple, tensors))
        eager = functools.partial(type(model).call, model, *args, **kwargs)
        for traced in kind.traces:
            if (traced.shapes == shapes or fits(shapes, traced.shapes)) and self._is_unchanged():
                is_nested = kind.is_recorded and traced.meets_second_gradients(tensors)
                return None if is_nested else functools.partial(_run, traced, tensors, eager)
        kind.seen = opened([shapes, kind.seen or shapes])
        count = kind.eager
        if kind.by_shapes is not None and len(kind.by_shapes) < _MOST_KINDS:
            count = kind.by_shapes.setdefault(shapes, EagerCalls(count.cost, count.most_saved))
        elif kind.by_shapes is not None and (count := kind.by_shapes.get(shapes)) is None:  # type: ignore[assignment]
            return None
        if not has_earned_a_trace(count, self._guard.options):
            return functools.partial(counted, eager, count)
        count.start_again()
        return functools.partial(self._take_over, model, kind, (args, kwargs), tensors, eager)

    def _is_unchanged(self) -> bool:
        state = self._state
        if state is not None and state.changed_layer() is None:
            return True
        self._state = None
        for kind in list(self._kinds.values()):
            for count in [kind.eager, *(kind.by_shapes or {}).values()] if kind.traces else ():
                count.start_again(was_in_vain=True)
            kind.traces = []
        return False

    def _take_over(
        self, model: Any, kind: _Kind, arguments: Any, tensors: list[tf.Tensor], eager: Any
    ) -> Any:
        """This call is still eager. It shows whether layers change, and what a trace must give."""
        start = time.perf_counter()
        self._contained(kind, functools.partial(self._look_at_layers, model))
        looking = time.perf_counter() - start
        with self._calls.keeping_the_context():
            outputs = eager()
        start = time.perf_counter()
        results = [each for each in tf.nest.flatten(outputs) if isinstance(each, tf.Tensor)]
        is_nested = keras_calls.may_take_second_gradients(results)
        if not kind.stays_eager:
            self._contained(
                kind,
                functools.partial(self._trace, model, kind, arguments, tensors, outputs, is_nested),
            )
        LEDGER.lost += looking + time.perf_counter() - start
        return outputs

    def _contained(self, kind: _Kind, work: Callable[[], None]) -> None:
        try:
            with self._lock, tf_internals.unobserved():
                work()
        except (HasPythonState, StaysEager) as reason:
            kind.stays_eager = True
            self._guard.note(Finding("call-eager", detail=str(reason)))
        except NeedsExactSizes as reason:
            kind.by_shapes = {}
            self._guard.note(Finding("traced-for-each-shape", detail=str(reason)))
        except Exception as error:
            self.is_off = kind.stays_eager = True
            contain(error, self._guard.note)

    def _look_at_layers(self, model: Any) -> None:
        if not self._is_unchanged():
            self._state = LayerState(model)

    def _refuse_changes(self) -> LayerState:
        assert self._state is not None
        if (layer := self._state.changed_layer()) is not None:
            raise StaysEager(f"The layer {layer.name!r} changes one of its attributes in a call.")
        return self._state

    def _trace(
        self,
        model: Any,
        kind: _Kind,
        arguments: Any,
        tensors: list[tf.Tensor],
        outputs: Any,
        is_nested: bool,
    ) -> None:
        layers = self._refuse_changes().layers
        if is_nested:
            raise StaysEager(_UNDER_A_TAPE)
        shapes = (
            kind.seen if kind.by_shapes is None and kind.seen else [each.shape for each in tensors]
        )
        template = _replaced(arguments, lambda: _TENSOR)

        def call(given: list[tf.Tensor]) -> Any:
            args, kwargs = _replaced(template, iter(given).__next__)
            return type(model).call(model, *args, **kwargs)

        specs = [
            tf.TensorSpec(shape, each.dtype) for shape, each in zip(shapes, tensors, strict=True)
        ]
        attach = functools.partial(functions.attach, guard=self._guard)
        traced = TracedCall(call, layers, self._calls, specs, attach)
        self._refuse_changes()
        if kind.is_recorded and not traced.keeps_unused_gradients_none:
            raise StaysEager(_UNDER_A_TAPE)
        if not traced.agrees_with(outputs, tensors):
            raise StaysEager("Its trace gives other results than its eager call.")
        kind.traces = [*kind.traces, traced]


def _is_ordinary() -> bool:
    is_debugged = tf.config.functions_run_eagerly() or tf_internals.has_op_callbacks()
    return not (is_debugged or tf.distribute.has_strategy())


def has_earned_a_trace(count: EagerCalls, options: Options) -> bool:
    strategy = Strategy.COUNTED if tf_internals.is_deterministic() else Strategy.TIMED
    strategy = strategy if options.mode == "auto" else Strategy.MOST_XLA
    return count.have_earned_a_trace(LEDGER, strategy, time.perf_counter() - _IMPORTED_AT)


def counted(eager: Callable[[], Any], count: EagerCalls) -> Any:
    start = time.perf_counter()
    outputs = eager()
    count.record(time.perf_counter() - start, LEDGER)
    return outputs


def _run(traced: TracedCall, tensors: list[tf.Tensor], eager: Callable[[], Any]) -> Any:
    try:
        return traced(tensors)
    except tf.errors.OpError:
        if traced.writes:
            raise
    return eager()  # It words the error as the script knows it.


# Stands for a tensor, so that a trace does not keep its first batch.
_TENSOR = object()


def _is_a_tensor(value: Any) -> bool:
    is_an_array = type(value) is np.ndarray and value.dtype.kind in "biuf"
    return isinstance(value, tf.Tensor) or is_an_array or value is _TENSOR


def _described(value: Any, tensors: list[tf.Tensor]) -> Hashable:
    """All that selects a trace but the sizes. The tensors are appended to `tensors`."""
    kind: Any = type(value)
    if value is None or kind in (bool, int, float, str):
        return kind, value
    if kind in (tuple, list):
        return kind, *[_described(each, tensors) for each in value]
    if _is_a_tensor(value):
        if any(getattr(value, name, None) is not None for name in keras_calls.ATTACHMENTS):
            raise _Irregular
        tensors.append(tensor := tf.constant(value) if kind is np.ndarray else value)
        return tensor.dtype, len(tf_internals.shape_tuple(tensor))
    if isinstance(value, Mapping) and all(type(name) is str for name in value):
        return kind, *[(name, _described(each, tensors)) for name, each in value.items()]
    raise _Irregular


def _replaced(value: Any, new: Callable[[], Any]) -> Any:
    """With `new()` for each tensor, in the order of `_described`."""
    if type(value) in (tuple, list):
        return type(value)([_replaced(each, new) for each in value])
    if isinstance(value, Mapping):
        return type(value)({name: _replaced(each, new) for name, each in value.items()})  # type: ignore[call-arg]
    return new() if _is_a_tensor(value) else value
