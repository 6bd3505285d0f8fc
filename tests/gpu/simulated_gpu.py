"""Import this before any op runs, and TensorFlow sees SIMULATED_GPUS devices of type "GPU".

They run no CUDA kernel and no XLA. End the process with `os._exit`.
"""

import ctypes
import os
import pathlib
import subprocess
import tempfile

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import load_library

_TENSORFLOW = pathlib.Path(tf.__file__).parent

with tempfile.TemporaryDirectory() as _folder:
    _built, _source = os.path.join(_folder, "gpu.so"), pathlib.Path(__file__).with_suffix(".c")
    _command = ["cc", "-shared", "-fPIC", f"-I{_TENSORFLOW}/include", _source, "-o", _built]
    subprocess.run(_command, check=True)
    ctypes.CDLL(str(_TENSORFLOW / "libtensorflow_framework.so.2"), mode=ctypes.RTLD_GLOBAL)
    load_library.load_pluggable_device_library(_built)
    _plugin = ctypes.CDLL(_built)


def waits(call):
    """How often `call` makes the host wait for a GPU."""
    before = _plugin.count_waits()
    call()
    return _plugin.count_waits() - before


def placements(call):
    """The (op type, device) pairs of the graphs that `call` runs."""
    context.enable_run_metadata()
    try:
        call()
        functions = context.export_run_metadata().function_graphs
    finally:
        context.disable_run_metadata()
    graphs = (graph for function in functions for graph in function.partition_graphs)
    return {(node.op, node.device[-5:]) for graph in graphs for node in graph.node}
