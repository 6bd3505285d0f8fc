"""Every private Keras name that the guard uses."""

from __future__ import annotations

import contextlib
import math
import sys
import threading
import types
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import tensorflow as tf

from keras_xla_guard._compat import keras_adapters
from keras_xla_guard._compat.function_hooks import FunctionType

# Keras's loops, each with the model's attribute that ends it.
STOP_FLAGS = {"fit": "stop_training", "evaluate": "stop_evaluating", "predict": "stop_predicting"}
_TRAINER_FILES = tuple(each.trainer_file for each in keras_adapters.ADAPTERS)
# Several threads may start `predict` at once, and `jit_compile_off` must not overlap.
making_functions = threading.RLock()


@contextlib.contextmanager
def jit_compile_off(model: Any) -> Iterator[None]:
    """Make Keras build plain functions. The public setter would refuse to put True back."""
    with making_functions:
        before = getattr(model, "_jit_compile", None)
        object.__setattr__(model, "_jit_compile", False)
        try:
            yield
        finally:
            object.__setattr__(model, "_jit_compile", before)


def layer_names(model: Any) -> set[str]:
    return {layer.name for layer in model._flatten_layers()}


def keras_2_layers_in(model: Any) -> list[Any]:
    """Those that a Keras 3 model holds, and does not know of."""
    found: list[Any] = []
    pending = [each for layer in model._flatten_layers() for each in vars(layer).values()]
    seen: set[int] = set()
    for each in pending:
        if id(each) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, dict | list | tuple):
            pending += each.values() if isinstance(each, dict) else each
        elif isinstance(each, keras_adapters.layer_types()) and keras_adapters.is_of_keras_2(each):
            found.append(each)
    return found


def symbolic_inputs(model: Any) -> Any:
    """Those of a functional or sequential model, nested as it takes them, or else None."""
    inputs = getattr(model, "inputs", None)
    if not inputs:
        return None
    # `input` has the structure, which may be a dict. A Sequential may lack it.
    try:
        return model.input
    except (AttributeError, ValueError):
        return inputs[0] if len(inputs) == 1 else inputs


def declared_inputs(model: Any) -> Any:
    """As `symbolic_inputs`, with a spec for each."""
    inputs, spec_of = symbolic_inputs(model), keras_adapters.adapter_for(model).spec_of
    return None if inputs is None else tf.nest.map_structure(spec_of, inputs)


def layers_being_called() -> list[Any]:
    """Outermost first."""
    layers: dict[int, Any] = {}
    frame: FrameType | None = sys._getframe(1)
    kinds = keras_adapters.layer_types()
    while frame is not None:
        # In older releases AutoGraph converts Keras 2's own code, and so renames it.
        if frame.f_code.co_name in ("__call__", "tf____call__"):
            layer = frame.f_locals.get("self")
            if isinstance(layer, kinds):
                layers.setdefault(id(layer), layer)
        frame = frame.f_back
    return list(reversed(layers.values()))


def tf_functions_in(step_function: Any) -> list[Any]:
    """Keras wraps its `tf.function`s in Python closures, differently in each release."""
    reached = {id(step_function): step_function}
    pending = [step_function]
    for current in pending:
        if isinstance(current, FunctionType):
            inner = [current.python_function]
        else:
            inner = [_content(cell) for cell in getattr(current, "__closure__", None) or ()]
        for each in inner:
            if isinstance(each, types.FunctionType | FunctionType) and id(each) not in reached:
                reached[id(each)] = each
                pending.append(each)
    return [each for each in pending if isinstance(each, FunctionType)]


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def step_on_fetched_batch(step_function: Any) -> Any:
    """The `tf.function` for one batch, if Keras's `step_function` fetches that eagerly, or None.

    Older releases fetch inside the graph, so that their step has other shapes and other traces.
    """
    code = getattr(step_function, "__code__", None)
    if code is None or not is_trainer_file(code.co_filename):
        return None
    if "get_next_as_optional" not in code.co_names or "one_step_on_data" not in code.co_freevars:
        return None
    cell = step_function.__closure__[code.co_freevars.index("one_step_on_data")]
    return next(iter(tf_functions_in(_content(cell))), None)


def is_trainer_file(filename: str) -> bool:
    return filename.replace("\\", "/").endswith(_TRAINER_FILES)


def feeds_steps(filename: str, function: str) -> bool:
    return is_trainer_file(filename) and function not in ("train_step", "test_step", "predict_step")


class Loop(NamedTuple):
    """A running `fit`, `evaluate` or `predict`, as its local variables show it."""

    method: str
    model: Any
    callbacks: Any
    # None where the data does not say how long it is.
    batches: int | None
    batches_done: int
    # The running one included.
    epochs_left: int
    # Keras 3's source of iterators.
    epoch_iterator: Any


def running_loops() -> list[Loop]:
    """Those on this thread's stack, innermost first."""
    loops, frame = [], sys._getframe(1)
    while frame.f_back is not None:
        if (loop := _loop_in(frame)) is not None:
            loops.append(loop)
        frame = frame.f_back
    return loops


def calling_loop() -> Loop | None:
    """The loop that has itself called the function that asks, or None."""
    return _loop_in(sys._getframe(2))


def predictions_of_caller() -> Any:
    """What the `predict` that has called the function that asks has collected, or None.

    It is nested as the model's outputs are, with a list of all batches in the place of each.
    """
    frame = sys._getframe(2)
    return frame.f_locals.get("outputs") if _loop_in(frame) else None


def _loop_in(frame: FrameType) -> Loop | None:
    method = frame.f_code.co_name
    if method not in STOP_FLAGS or not is_trainer_file(frame.f_code.co_filename):
        return None
    names = frame.f_locals
    # Until its callbacks are set up, Keras is only looking at the first batches.
    if not hasattr(names.get("callbacks"), "callbacks"):
        return None
    batches = keras_adapters.adapter_for(names.get("self")).batches(names)
    return Loop(
        method,
        names.get("self"),
        names.get("callbacks"),
        int(batches) if batches and batches > 0 else None,
        names.get("begin_step", names.get("step", 0)),
        names.get("epochs", 1) - names.get("epoch", 0),
        names.get("epoch_iterator"),
    )


def dataset_of(epoch_iterator: Any) -> Any:
    return getattr(epoch_iterator, "_distributed_dataset", None)


def steps_left_in_epoch(epoch_iterator: Any, step: int) -> int:
    """How often the loop will call its function from `step` on, unless the data ends before."""
    try:
        planned, known = epoch_iterator.num_batches, epoch_iterator._num_batches
        in_data = known - epoch_iterator._steps_seen + 1 if known else sys.maxsize
    except AttributeError:
        return 1
    return min(int(planned or sys.maxsize) - step, in_data)


def wrap_iterators(loop: Loop, wrap: Callable[[Any], Iterator[Any]]) -> None:
    """Have `loop` read each iterator that it makes from now on through `wrap`."""
    dataset = dataset_of(loop.epoch_iterator)
    if isinstance(dataset, tf.data.Dataset):
        loop.epoch_iterator._get_iterator = lambda: wrap(iter(dataset))


def seconds_between_redraws(logger: Any) -> float | None:
    """Those of a `ProgbarLogger`. None if its bar averages the logs, and so needs every batch's."""
    bar = getattr(logger, "progbar", None)
    if bar is None or getattr(logger, "verbose", 1) != 1:
        return math.inf
    # The bar ignores an update that comes a moment too soon.
    return 1.1 * bar.interval if getattr(bar, "stateless_metrics", None) == set() else None


def asked_for_xla(model: Any) -> bool:
    """Also where Keras has switched it off since."""
    config = getattr(getattr(model, "_compile_config", None), "config", None) or {}
    return config.get("jit_compile") is True


def progress_bar_is_mid_line() -> bool:
    for loop in running_loops():
        logger = getattr(loop.callbacks, "_progbar", None)
        bar = getattr(logger, "progbar", None)
        if getattr(bar, "_dynamic_display", False) and getattr(bar, "_prev_total_width", 0):
            # The next redraw must not erase the message as if it were the old bar.
            bar._prev_total_width = 0  # type: ignore[union-attr]
            return True
    return False
