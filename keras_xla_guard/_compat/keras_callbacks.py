"""The private names of Keras's callbacks, and of the `CallbackList` that holds them."""

from __future__ import annotations

from typing import Any

import keras

# While this attribute of its list is true, Keras 2 warns of a hook that is slower than a step.
WARNS_OF_SLOW_HOOKS = "_check_timing"


class Callback(keras.callbacks.Callback):
    """One without batch hooks, which both versions of Keras take."""

    # Otherwise Keras 2 would wait for each step's logs.
    _supports_tf_logs = True

    def _implements_train_batch_hooks(self) -> bool:
        return False

    _implements_test_batch_hooks = _implements_predict_batch_hooks = _implements_train_batch_hooks


def only_writes_logs(board: Any) -> bool:
    """False for a `TensorBoard` that profiles or times batches, or numbers them by a variable."""
    is_of_keras_2 = hasattr(board, "_supports_tf_logs")
    counts_in_python = board.update_freq == "epoch" or not is_of_keras_2
    return counts_in_python and not (board._should_trace or board.write_steps_per_second)


def leave_progress_line(callbacks: Any) -> bool:
    """Whether a progress bar is on the current line. If so, its next redraw will erase nothing."""
    bar: Any = getattr(getattr(callbacks, "_progbar", None), "progbar", None)
    if not (getattr(bar, "_dynamic_display", False) and getattr(bar, "_prev_total_width", 0)):
        return False
    bar._prev_total_width = 0
    return True
