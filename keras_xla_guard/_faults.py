"""Tells the user's exceptions from faults in the guard, which must cost only speed.

The guard's code runs in the middle of the user's script. Each place where the script enters it
catches `Exception`, calls `contain`, and then does what the unguarded script would have done.
"""

from __future__ import annotations

import builtins
import inspect
import itertools
import signal
import traceback
import types
from collections.abc import Callable

from keras_xla_guard._report.findings import Finding, fault_finding
from keras_xla_guard._report.report import StrictModeError

# The guard's own code raises, or passes on, only the exceptions of these packages.
_LIBRARIES = ("keras_xla_guard", "tensorflow", "keras", "tf_keras", "numpy", "google")


class RefusedModel(TypeError):
    """Raised on purpose, for a model that the guard would train wrongly."""


def contain(error: Exception, note: Callable[[Finding], object]) -> None:
    """Raises `error` again if it is meant for the user, and otherwise has it reported."""
    let_through(error)
    note(fault_finding(error))


def let_through(error: BaseException) -> None:
    """Raises `error` again if it has only interrupted the guard, as a time limit does."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_meant = isinstance(error, StrictModeError | RefusedModel)
    is_meant = is_meant or any(map(_is_a_signal_handler, frames))
    if is_meant or (frames and _comes_from_another_thread(error, frames[-1])):
        raise error


def _is_a_signal_handler(frame: types.FrameType) -> bool:
    """A handler may have uninstalled itself, or deleted its arguments, so both are tried."""
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    if any(getattr(each, "__code__", None) is frame.f_code for each in handlers):
        return True
    names, rest, _, values = inspect.getargvalues(frame)
    arguments = [*map(values.get, names), *values.get(rest or "", ())]
    return frame.f_back is not None and any(
        isinstance(number, int) and interrupted is frame.f_back
        for number, interrupted in itertools.pairwise(arguments)
    )


def _comes_from_another_thread(error: BaseException, last: types.FrameType) -> bool:
    """Such an exception appears in code that cannot know its class."""
    kind = type(error)
    is_known = kind is getattr(builtins, kind.__name__, None) and kind is not TimeoutError
    is_known |= _package(kind.__module__) in _LIBRARIES
    return not is_known and _package(last.f_globals.get("__name__", "")) in _LIBRARIES


def _package(module: str) -> str:
    return module.partition(".")[0]
