"""The hook policy: what each callback needs of single batches, and when it may end the job."""

from __future__ import annotations

import enum
import types
from typing import Any, NamedTuple

from keras_xla_guard._compat.keras_adapters import Callback


class Need(enum.IntEnum):
    NOTHING = enum.auto()
    # It only shows the logs, and can have them a moment late.
    SHOWS_LOGS = enum.auto()
    # It only reads the logs, and can have them after later steps have run.
    READS_LOGS = enum.auto()
    # It may look at the model, or change it, so each step runs in its turn.
    SINGLE_STEPS = enum.auto()


class Policy(NamedTuple):
    need: Need
    # The callback with the greatest need.
    neediest: str
    # Whether no step may follow one whose loss is not finite.
    stops_at_nan: bool = False


_HOOKS = """on_batch_begin on_batch_end on_epoch_begin on_epoch_end on_predict_batch_begin
    on_predict_batch_end on_test_batch_begin on_test_batch_end on_test_begin on_test_end
    on_train_batch_begin on_train_batch_end""".split()


def policy_for(callbacks: Any, mode: str, api: Any) -> Policy:
    """For a `CallbackList`, in the loop that `mode` names. `api` is its Keras's `callbacks`."""
    names = [f"on_{mode}_batch_begin", f"on_{mode}_batch_end"]
    if not all(_is_written_in(getattr(type(callbacks), name), api.CallbackList) for name in names):
        return Policy(Need.SINGLE_STEPS, type(callbacks).__name__)
    # A training hook calls its older name by default.
    names += ["on_batch_begin", "on_batch_end"] if mode == "train" else []
    needs = [(_need_of(each, names, api), type(each).__name__) for each in callbacks.callbacks]
    stops = mode == "train" and any(type(c) is api.TerminateOnNaN for c in callbacks.callbacks)
    return Policy(*max(needs, default=(Need.NOTHING, "")), stops)


def _need_of(callback: Any, names: list[str], api: Any) -> Need:
    hooks, kind = [getattr(callback, name, None) for name in names], type(callback)
    if all(_is_written_in(hook, api.Callback, Callback.__base__) for hook in hooks):
        return Need.NOTHING
    if not all(_is_written_in(hook, api.Callback, kind) for hook in hooks):
        return Need.SINGLE_STEPS
    if kind in (api.ModelCheckpoint, api.BackupAndRestore) and callback.save_freq == "epoch":
        return Need.NOTHING
    if kind is api.ProgbarLogger:
        return Need.SHOWS_LOGS
    if kind is api.TerminateOnNaN or (kind is api.TensorBoard and _only_writes_logs(callback)):
        return Need.READS_LOGS
    return Need.SINGLE_STEPS


def _only_writes_logs(board: Any) -> bool:
    """Not where it profiles or times batches, or numbers them by a variable as Keras 2 does."""
    counts_in_python = board.update_freq == "epoch" or not hasattr(board, "_supports_tf_logs")
    return counts_in_python and not (board._should_trace or board.write_steps_per_second)


def epochs_sure_to_run(callbacks: Any, planned: int, api: Any) -> int:
    """How many of the `planned` epochs no callback can cut off, the running one included."""
    sure = planned
    for callback in callbacks.callbacks:
        if type(callback) is api.EarlyStopping:
            sure = min(sure, max(callback.patience - getattr(callback, "wait", 0), 1))
        elif not _is_known_not_to_stop(callback, api):
            sure = min(sure, 1)
    return sure


def _is_known_not_to_stop(callback: Any, api: Any) -> bool:
    """Keras's own callbacks end a job only if it has failed. Any other code might at any time."""
    kind = type(callback)
    own = kind.__mro__[:-1] if getattr(api, kind.__name__, None) is kind else ()
    hooks = (getattr(callback, name, None) for name in _HOOKS)
    is_plain = all(_is_written_in(hook, api.Callback, Callback.__base__, *own) for hook in hooks)
    return is_plain and kind is not api.LambdaCallback


def _is_written_in(method: Any, *classes: Any) -> bool:
    """False also for a method that was patched onto one of those classes, or wrapped in a proxy."""
    function = method.__func__ if type(method) is types.MethodType else method
    module = function.__globals__.get("__name__") if type(function) is types.FunctionType else None
    return any(module == each.__module__ for each in classes)
