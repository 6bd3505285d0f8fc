"""Whether anything else in the process could touch a variable while this thread is at work."""

from __future__ import annotations

import threading

from keras_xla_guard._compat import threads
from keras_xla_guard._compat.iterators import running_datasets
from keras_xla_guard._graph.datasets import can_be_read_ahead
from keras_xla_guard._runtime import background

# The modules whose threads only pass on a notebook's output, watch its connection, save its
# history or redraw a progress bar.
_HARMLESS_MODULES = frozenset(
    """ipykernel.control ipykernel.heartbeat ipykernel.iostream ipykernel.parentpoller
    ipykernel.shellchannel IPython.core.history tqdm._monitor""".split()
)


def may_touch_variables() -> bool:
    return _has_other_threads() or not all(map(can_be_read_ahead, running_datasets()))


def _has_other_threads() -> bool:
    harmless = {each.ident for each in threading.enumerate() if _is_harmless(each)}
    return bool(threads.running_threads() - harmless - {threading.get_ident()})


def _is_harmless(thread: threading.Thread) -> bool:
    return background.is_idle_worker(thread) or threads.module_run_by(thread) in _HARMLESS_MODULES
