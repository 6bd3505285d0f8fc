"""Whether there is known to be memory for the guard's work, beyond what the script needs."""

from __future__ import annotations

import tensorflow as tf

from keras_xla_guard import _host as host
from keras_xla_guard._compat import tf_internals
from keras_xla_guard._graph.sizes import usual_element_count
from keras_xla_guard._partition.work import is_heavy
from keras_xla_guard._rewrite.prepare import Prepared

# A snapshot, the results of a trial, and its inputs moved by a rounding with their results.
_COPIES_OF_THE_VARIABLES = 4
# The saved values, the same moved by a rounding, and what is on its way from the device.
_COPIES_ON_THE_HOST = 3
# TensorFlow does not tell how large a GPU is, but none that it supports has less than twice this.
_SURELY_ON_A_GPU = 1 << 30


def peak_in_a_pool(device: str) -> int:
    """0 where tensors come out of the host's memory at large, as with oneDNN, which also counts."""
    if "CPU" in device and tf_internals.uses_onednn():
        return 0
    try:
        return tf.config.experimental.get_memory_info(device)["peak"]
    except ValueError:
        return 0


def fits_beside_steps(device: str, variable_bytes: int) -> bool:
    """Whether a trial on copies of the variables can run while real steps do."""
    copies = _COPIES_OF_THE_VARIABLES * variable_bytes
    peak = peak_in_a_pool(device)
    if "CPU" in device:
        # A pool has a limit of its own, which it does not tell.
        return not peak and copies + host.resident_bytes() < host.free_bytes()
    gpus = tf.config.list_physical_devices("GPU")
    is_limited = any(map(tf.config.get_logical_device_configuration, gpus))
    return not is_limited and copies + 2 * peak < _SURELY_ON_A_GPU


def host_can_save(variable_bytes: int) -> bool:
    """Whether the host has room for what a trial that borrows the variables has to put back."""
    return _COPIES_ON_THE_HOST * variable_bytes < host.free_bytes()


def may_exhaust_the_host(prepared: Prepared) -> bool:
    """XLA may keep the results of all heavy ops at once, and on a CPU that ends the process."""
    results = (value for node in prepared.graph.nodes if is_heavy(node) for value in node.outputs)
    size = sum(usual_element_count(value) * value.dtype.size for value in results)
    return prepared.target.device_type == "CPU" and size > host.free_bytes()
