"""What can be wrong with an installation. The guard and `why` both read this table.

It needs no TensorFlow.
"""

from __future__ import annotations

from typing import NamedTuple


class Defect(NamedTuple):
    # Regular expressions, in the form that `errors` takes.
    messages: tuple[str, ...]
    what: str
    fix: str


_REINSTALL = "Run pip install 'tensorflow[and-cuda]'"
# Older releases say that ptxas is missing, and then do without it.
_FATALLY = "(?!.{0,80}Relying on driver)"

DEFECTS = {
    "libdevice": Defect(
        ("libdevice not found at", r"libdevice is required by this HLO module but was not found"),
        "XLA cannot find libdevice, a part of the CUDA toolkit.",
        f"{_REINSTALL}, or set XLA_FLAGS=--xla_gpu_cuda_data_dir=FOLDER, where FOLDER holds "
        "nvvm/libdevice.",
    ),
    "ptxas": Defect(
        (
            f"ptxas not found{_FATALLY}",
            f"Failed to launch ptxas{_FATALLY}",
            "Couldnt find a suitable version of ptxas",
            "No PTX compilation provider is available",
            "ptxas returned an error during compilation of ptx to sass",
            f"ptxas too old{_FATALLY}",
        ),
        "XLA cannot find a ptxas that fits this GPU. That is CUDA's assembler.",
        f"{_REINSTALL}, or put the bin folder of a recent CUDA toolkit on PATH.",
    ),
    "no-compiler": Defect(
        (
            "could not find registered (?:platform|compiler|transfer manager|computation placer)",
            "Could not find (?:registered platform|compiler for platform)",
            "No JIT device registered for",
        ),
        "XLA has no compiler for this device. A plug-in such as tensorflow-metal or "
        "tensorflow-directml brings none.",
        "Compile with jit_compile=False, or hide the device with "
        'tf.config.set_visible_devices([], "GPU") to use XLA on the CPU.',
    ),
    "cudnn": Defect(
        (
            "DNN library initialization failed",
            "Could not create cudnn handle",
            "Loaded runtime CuDNN library:[0-9.]{1,12} but source was compiled with",
            "DNN library is not found",
            "Not able to initialize the dnn library",
            "dnn != nullptr",
        ),
        "cuDNN fails to start. Its version does not fit TensorFlow's, or the GPU's memory is full.",
        f"{_REINSTALL}, and take any other cuDNN off LD_LIBRARY_PATH. If another process uses the "
        "GPU, set TF_FORCE_GPU_ALLOW_GROWTH=true.",
    ),
    # The log nearly always has one of the messages above as well.
    "kernel-compiler": Defect(
        ("JIT compilation failed",),
        "TensorFlow could not build a GPU kernel, which it does even without XLA. Most often "
        "libdevice or ptxas is missing.",
        f"{_REINSTALL}, or set XLA_FLAGS=--xla_gpu_cuda_data_dir=FOLDER, where FOLDER is that of "
        "a CUDA toolkit.",
    ),
}
