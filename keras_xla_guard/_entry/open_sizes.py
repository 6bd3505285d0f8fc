"""Traces a function once more with its changing sizes open, and not once for each shape."""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections.abc import Callable, Collection, Hashable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xla_guard._compat import dry_calls, function_hooks, keras_calls, tf_internals
from keras_xla_guard._compat.function_hooks import TracedFunction
from keras_xla_guard._compat.static_sizes import noting_reads_of_open_sizes
from keras_xla_guard._faults import let_through
from keras_xla_guard._report.findings import Finding
from keras_xla_guard._runtime.trace import Trace, current_target
from keras_xla_guard._trial.open_traces import traces_agree
from keras_xla_guard._trial.whole_step import can_be_replayed

# One shape for each tensor of a call. An open one has None for the sizes that change.
Shapes = tuple[tuple[int | None, ...], ...]
_MOST_KINDS = 256


class NeedsExactSizes(Exception):
    """The message says why."""


def opened(seen: Collection[Shapes]) -> Shapes:
    return tuple(
        tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True))
        for shapes in zip(*seen, strict=True)
    )


def fits(shapes: Shapes, open_shapes: Shapes) -> bool:
    return opened([shapes, open_shapes]) == open_shapes


def trace_openly(trace: Callable[[], Any]) -> Any:
    """The result of `trace`, which leaves some sizes open. Raises `NeedsExactSizes`."""
    try:
        with noting_reads_of_open_sizes() as readers:
            concrete = trace()
    except Exception as error:
        let_through(error)
        if not readers:
            raise NeedsExactSizes(f"With open sizes it raises {type(error).__name__}.") from None
    if readers:
        raise NeedsExactSizes(f"`{readers[0]}` reads a size that changes, as a Python number.")
    return concrete


@dataclasses.dataclass
class _Kind:
    """The calls that differ only in their sizes."""

    exact: list[Shapes] = dataclasses.field(default_factory=list)
    open_shapes: Shapes | None = None
    function: Any = None
    stays_exact: bool = False


class OpenTraces:
    """For one `tf.function` that TensorFlow would trace for each shape."""

    def __init__(
        self, function: Any, attach: Callable[[Any], object], note: Callable[[Finding], object]
    ) -> None:
        self._function, self._attach, self._note = weakref.proxy(function), attach, note
        self._kinds: dict[Hashable, _Kind] = {}
        self._lock = threading.RLock()

    def function_for(self, args: Any, kwargs: Any) -> Any:
        """The `tf.function` with an open trace for that call, or None if it keeps an exact one."""
        if keras_calls.is_recorded() or tf.distribute.has_strategy():
            return None  # A gradient's function takes its sizes as data, and needs exact ones.
        leaves = tf.nest.flatten((args, kwargs))
        shapes = tuple(tuple(each.shape) for each in leaves if _is_an_array(each))
        with self._lock:
            if len(self._kinds) >= _MOST_KINDS:
                self._kinds = {key: each for key, each in self._kinds.items() if each.function}
            kind = self._kinds.setdefault((*kwargs, *map(_kind_of, leaves)), _Kind())
            if shapes in kind.exact:
                return None
            if kind.open_shapes is not None and fits(shapes, kind.open_shapes):
                return kind.function
            if kind.stays_exact:
                return None
            wanted = opened([shapes, *kind.exact, *filter(None, [kind.open_shapes])])
            # A second batch size is mostly that of a last batch, and so the last to come.
            is_due = len(kind.exact) > 1 or any(None in each[1:] for each in wanted)
            is_due &= all(map(all, shapes))  # An empty batch has nothing to compare on.
            # A short batch is likely to come, and would cost one more trace.
            widest = tuple(
                (None, *each[1:]) if None in each and each[0] != 1 else each for each in wanted
            )
            for attempt in dict.fromkeys([widest, wanted]) if is_due else ():
                try:
                    kind.function, kind.open_shapes = (
                        self._open(kind, attempt, args, kwargs),
                        attempt,
                    )
                    return kind.function
                except NeedsExactSizes as reason:
                    why = str(reason)
            if is_due:
                kind.stays_exact = kind.function is None or len(kind.exact) > 2
                self._note(Finding("traced-for-each-shape", detail=why))
            kind.exact.append(shapes)
            return None

    def _open(self, kind: _Kind, wanted: Shapes, args: Any, kwargs: Any) -> Any:
        """Raises `NeedsExactSizes`."""
        original = self._function
        function = tf.function(
            original.python_function, **function_hooks.function_arguments(original)
        )
        self._attach(function)
        earlier = _with_arrays(args, kwargs, kind.exact[-1], _resized)
        specs = _with_arrays(args, kwargs, wanted, lambda x, shape: tf.TensorSpec(shape, x.dtype))
        exact = dry_calls.trace_of(original, *earlier)
        trace = Trace(TracedFunction.of(exact))
        if trace.scan.seeded_ops:
            raise NeedsExactSizes("Each trace has its own streams of seeded random numbers.")
        if not can_be_replayed(trace.graph):
            raise NeedsExactSizes("It has a side effect, so two traces cannot be compared.")
        concrete = trace_openly(lambda: dry_calls.trace_of(function, *specs))
        _compare(trace, exact, concrete, dry_calls.flat_inputs(original, exact, *earlier))
        return function


def _compare(trace: Trace, exact: Any, concrete: Any, inputs: list[tf.Tensor]) -> None:
    """Raises `NeedsExactSizes` unless the open trace `concrete` does what the `exact` one does."""
    other, device = Trace(TracedFunction.of(concrete)), current_target(inputs).default_device
    count = len(inputs) - len(exact.captured_inputs)
    known = {id(each): place for place, each in enumerate(inputs) if place >= count}
    extra = [each for each in concrete.captured_inputs if id(each) not in known]
    streams = trace.stream_states(device).handles
    own_streams = other.stream_states(device).handles
    is_alike = _structure(exact) == _structure(concrete) and len(streams) == len(own_streams)
    if not is_alike or any(each.dtype == tf.resource for each in extra):
        raise NeedsExactSizes("With open sizes it returns or uses something else.")
    known.update({id(each): place for place, each in enumerate(extra, len(inputs) + len(streams))})
    places = [*range(count), *(known[id(each)] for each in concrete.captured_inputs)]
    places += range(len(inputs), len(inputs) + len(streams))
    names = trace.plain_step(True).name, other.plain_step(True).name
    try:
        with tf_internals.unobserved():
            agrees = traces_agree(trace.graph, *names, inputs + streams, extra, places, device)
    except tf.errors.OpError as error:
        raise NeedsExactSizes(f"Comparing two traces has raised {type(error).__name__}.") from None
    if not agrees:
        raise NeedsExactSizes("With open sizes it gives other results.")


def _structure(concrete: Any) -> Any:
    types = tf.nest.map_structure(lambda x: getattr(x, "dtype", x), concrete.structured_outputs)
    return repr(types)


def _is_an_array(leaf: Any) -> bool:
    return isinstance(leaf, tf.Tensor | np.ndarray) and leaf.dtype not in (tf.resource, tf.variant)


def _kind_of(leaf: Any) -> Hashable:
    if _is_an_array(leaf):
        return str(leaf.dtype), len(leaf.shape)
    return repr(leaf) if isinstance(leaf, bool | int | float | str) else id(leaf)


def _with_arrays(
    args: Any, kwargs: Any, shapes: Shapes, make: Callable[[tf.Tensor, Any], Any]
) -> tuple[Any, Any]:
    given = iter(shapes)
    return tf.nest.map_structure(
        lambda x: make(tf.convert_to_tensor(x), next(given)) if _is_an_array(x) else x,
        (args, kwargs),
    )


def _resized(tensor: tf.Tensor, shape: tuple[int, ...]) -> tf.Tensor:
    """Cut or repeated along each axis, so that no earlier batch has to be kept."""
    array = tensor.numpy()
    for axis, size in enumerate(shape):
        array = np.take(array, np.arange(size), axis, mode="wrap")
    return tf.constant(array, tensor.dtype)
