"""What a test can ask of the GPU that `on_gpu.py` simulates: `from gpu import simulated_gpu`."""

import ctypes
import os

import pytest
import tensorflow as tf
from tensorflow.python.eager import context


def _plugin():
    path = os.environ.get("TF_PLUGGABLE_DEVICE_LIBRARY_PATH")
    if not path:
        pytest.skip("Only the simulated GPU can tell this.")
    return ctypes.CDLL(path)


def _increase(counter, call):
    before = counter()
    call()
    return counter() - before


def waits(call):
    """How often `call` makes the host wait for a GPU. A copy in either direction is a wait."""
    return _increase(_plugin().count_waits, call)


def reads(call):
    """How many copies `call` makes from a GPU to the host."""
    return _increase(_plugin().count_reads, call)


def cudnn_calls(call):
    """How many of cuDNN's recurrent ops `call` runs. A gradient counts as one too."""
    return _increase(_plugin().count_cudnn_calls, call)


def mirrored(**options):
    """A MirroredStrategy whose collectives cannot clash with an earlier one's in this process."""
    tf.distribute.MirroredStrategy._collective_key_base += 100_000
    return tf.distribute.MirroredStrategy(["GPU:0", "GPU:1"], **options)


def keep_busy(seconds):
    """As if that much work were queued. A call that waits for the device now takes this long."""
    _plugin().keep_busy(ctypes.c_double(seconds))


def placements(call):
    """The (op type, device) pairs of the graphs that `call` runs for the first time."""
    context.enable_run_metadata()
    try:
        call()
        functions = context.export_run_metadata().function_graphs
    finally:
        context.disable_run_metadata()
    graphs = (graph for function in functions for graph in function.partition_graphs)
    return {(node.op, node.device[-5:]) for graph in graphs for node in graph.node}
