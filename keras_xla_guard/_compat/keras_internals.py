"""Every private Keras name that the guard uses."""

from __future__ import annotations

import contextlib
import sys
import threading
import types
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

import keras

from keras_xla_guard._compat.function_hooks import FunctionType

_LOOPS = ("fit", "evaluate", "predict")
# Several threads may start `predict` at once, and `jit_compile_off` must not overlap.
making_functions = threading.RLock()


@contextlib.contextmanager
def jit_compile_off(model: Any) -> Iterator[None]:
    """Make Keras build plain functions. The public setter would refuse to put True back."""
    before = getattr(model, "_jit_compile", None)
    object.__setattr__(model, "_jit_compile", False)
    try:
        yield
    finally:
        object.__setattr__(model, "_jit_compile", before)


def layer_names(model: Any) -> set[str]:
    return {layer.name for layer in model._flatten_layers()}


def layers_being_called() -> list[Any]:
    """Outermost first."""
    layers: dict[int, Any] = {}
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "__call__":
            layer = frame.f_locals.get("self")
            if isinstance(layer, keras.layers.Layer):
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


def is_trainer_file(filename: str) -> bool:
    return filename.replace("\\", "/").endswith("keras/src/backend/tensorflow/trainer.py")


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


def running_loops() -> list[Loop]:
    """Those on this thread's stack, innermost first."""
    loops, frame = [], sys._getframe(1)
    while frame.f_back is not None:
        if frame.f_code.co_name in _LOOPS and is_trainer_file(frame.f_code.co_filename):
            loops.append(_loop(frame.f_code.co_name, frame.f_locals))
        frame = frame.f_back
    return loops


def _loop(method: str, names: Mapping[str, Any]) -> Loop:
    batches = getattr(names.get("epoch_iterator"), "num_batches", None)
    return Loop(
        method,
        names.get("self"),
        names.get("callbacks"),
        int(batches) if batches and batches > 0 else None,
        names.get("begin_step", names.get("step", 0)),
        names.get("epochs", 1) - names.get("epoch", 0),
    )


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
