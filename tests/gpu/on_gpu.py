"""Runs a command, and every process that it starts, with a simulated GPU that computes.

    python tests/gpu/on_gpu.py python train.py

It needs Linux and g++, and builds once for each TensorFlow. `--check` only looks for those two.

Real:
- Keras sees a GPU, so `jit_compile="auto"` turns XLA on.
- The placer, the GPU's list of kernels and types, and the tensors that stay on the host.
- Keras's choice of cuDNN, and Grappler's for Keras 2.
- Copies, and who waits for the stream.
- The allocator, its limit and `get_memory_info`.

Not real:
- Arithmetic, and XLA's code, are the CPU's. So a bad index raises.
- cuDNN's LSTM and GRU, and NCCL's collectives within one process, are simple loops.
- Time, but for the two settings below. The layout optimizer and the remapper are off.
- Keras 2 ignores `jit_compile=True` on any pluggable device, its optimizers' default included.
  Set `optimizer.jit_compile = True` by hand.
- Bytes: there is no workspace for cuDNN or for autotuning.

Settings, in the environment:
- SIMULATED_GPUS and SIMULATED_GPU_MIB: the number of devices, and the memory of each.
- SIMULATED_XLA_LAUNCH_MS and SIMULATED_KERNEL_MS keep the stream busy for that long after each
  launch, while the host goes on. They are read at each launch, so a tiny model can stand for a
  step of any length.
- SIMULATED_WITHOUT_XLA: XLA has no compiler for the device.
"""

import hashlib
import importlib.metadata
import importlib.util
import os
import pathlib
import shutil
import subprocess
import sys
import tempfile

HERE = pathlib.Path(__file__).resolve().parent


def check_machine():
    if sys.platform != "linux":
        sys.exit(f"The simulated GPU needs Linux, and this is {sys.platform}.")
    if not (shutil.which("gcc") and shutil.which("g++")):
        sys.exit("The simulated GPU needs gcc and g++. On Debian or Ubuntu: apt install g++")


def build():
    tensorflow = pathlib.Path(importlib.util.find_spec("tensorflow").origin).parent
    device, kernels = HERE / "simulated_gpu.c", HERE / "host_kernels.cc"
    sources = [each.read_text() for each in (device, kernels, *sorted(HERE.glob("*.h")))]
    key = repr([tensorflow, importlib.metadata.version("tensorflow"), sources])
    digest = hashlib.sha256(key.encode()).hexdigest()[:16]
    built = pathlib.Path.home() / ".cache" / f"simulated-gpu-{digest}.so"
    if built.exists():
        return built
    flags = ["-w", "-O1", "-fPIC", "-DNDEBUG", "-DEIGEN_MAX_ALIGN_BYTES=64"]
    flags.append(f"-I{tensorflow}/include")
    libraries = [f"-L{tensorflow}", f"-Wl,-rpath,{tensorflow}"]
    libraries += ["-l:libtensorflow_framework.so.2", "-l:libtensorflow_cc.so.2"]
    built.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=built.parent) as folder:
        subprocess.run(["gcc", *flags, "-c", device], cwd=folder, check=True)
        link = ["g++", *flags, "-std=c++17", "-shared", kernels, "simulated_gpu.o", *libraries]
        subprocess.run(link, cwd=folder, check=True)
        pathlib.Path(folder, "a.out").rename(built)
    return built


def main(command):
    if not command:
        sys.exit(__doc__)
    check_machine()
    if command != ["--check"]:
        os.environ["TF_PLUGGABLE_DEVICE_LIBRARY_PATH"] = str(build())
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # A real card would clash with this one.
        os.execvp(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1:])
