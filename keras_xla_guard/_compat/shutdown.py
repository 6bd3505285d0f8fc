"""Lets a process exit at once while another thread is inside XLA, which cannot be interrupted."""

from __future__ import annotations

import ctypes
import os
import sys
import types

from keras_xla_guard._compat import tf_internals

_libc = ctypes.CDLL(None) if os.name == "posix" else ctypes.pythonapi
# Without these functions of glibc, an exit has to wait for the thread.
CAN_LEAVE_A_THREAD_RUNNING = all(
    hasattr(_libc, name) for name in ("on_exit", "_pthread_cleanup_push")
)
# Room for a `pthread_mutex_t` or a `_pthread_cleanup_buffer`.
_STRUCT_BYTES = 256


def block_this_thread_at_exit() -> None:
    """Makes the calling daemon thread wait for ever, where Python would end it.

    Python calls `pthread_exit` in a thread that wants the GIL during shutdown. That unwinds
    TensorFlow's C++ frames, which aborts the process. A clean-up handler whose record is not on the
    stack runs before any frame is unwound, and this one never returns.
    """
    mutex, record = (_lasting(ctypes.create_string_buffer(_STRUCT_BYTES)) for _ in range(2))
    _libc.pthread_mutex_lock(mutex)
    _libc._pthread_cleanup_push(record, _address_of("pthread_mutex_lock"), mutex)


def skip_destructors() -> None:
    """Lets Python finish as usual, and then ends the process with its status at once.

    C++ destructors would tear XLA down under the running compilation, and the process would crash.
    """
    _lasting(tf_internals.runtime())
    # The thread keeps the script's globals alive, and with them any file that it has left open.
    # Python clears them, and so flushes that file, only if their module is alive too.
    _order_for_clearing(vars(_lasting(sys.modules["__main__"])))
    # These run in reverse order, and before every destructor that was registered earlier.
    _libc.on_exit(_address_of("_exit"), None)
    _libc["__cxa_atexit"](_address_of("fflush"), None, None)


def _order_for_clearing(names: dict[str, object]) -> None:
    """Python clears a living module from first name to last, so a destructor would find its
    imports gone. This puts the latest objects first, and modules, classes and functions last.
    """
    definitions = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
    for name in sorted(reversed(names), key=lambda name: isinstance(names[name], definitions)):
        names[name] = names.pop(name)


def _lasting(value: object) -> object:
    """Keeps `value` alive until the process ends."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def _address_of(function: str) -> ctypes.c_void_p:
    return ctypes.cast(_libc[function], ctypes.c_void_p)
