"""Compiles HLO for a GPU that is not there, with the CUDA plug-in of JAX.

It uses private names of jaxlib, so the Makefile pins its version.
"""

from __future__ import annotations

import importlib.metadata
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from jax._src.interpreters import mlir
from jaxlib import _hlo, _jax, xla_client
from jaxlib.mlir import ir

from benchmarks.gpu.executables import computation, with_aliases
from benchmarks.gpu.files import Program

# XLA's description of a device, with the figures of NVIDIA's data sheets.
_ANY_CARD = """threads_per_block_limit: 1024 threads_per_warp: 32 shared_memory_per_block: 49152
    registers_per_core_limit: 65536 registers_per_block_limit: 65536
    block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535"""
CARDS = {
    "t4": """cuda_compute_capability {major: 7 minor: 5} core_count: 40 fpus_per_core: 64
        clock_rate_ghz: 1.59 threads_per_core_limit: 1024 l2_cache_size: 4194304
        shared_memory_per_core: 65536 shared_memory_per_block_optin: 65536
        device_memory_size: 16106127360 memory_bandwidth: 320000000000""",
    "h100": """cuda_compute_capability {major: 9 minor: 0} core_count: 132 fpus_per_core: 128
        clock_rate_ghz: 1.98 threads_per_core_limit: 2048 l2_cache_size: 52428800
        shared_memory_per_core: 233472 shared_memory_per_block_optin: 232448
        device_memory_size: 85899345920 memory_bandwidth: 3350000000000""",
}


class Compiled(NamedTuple):
    optimized_hlo: str
    # Read and written, by XLA's cost analysis. It leaves out cuBLAS and cuDNN.
    bytes_accessed: float
    peak_bytes: int


class AbsentGpu:
    """A process can have only one, since the plug-in loads once."""

    def __init__(self, card: str) -> None:
        plug_in = _file_of("jax-cuda12-pjrt", "jax_plugins/xla_cuda12/xla_cuda_plugin.so")
        api = xla_client.load_pjrt_plugin_dynamically("cuda", plug_in)
        xla_client.initialize_pjrt_plugin("cuda")
        description = f"""platform_name: "CUDA" gpu_device_info {{{_ANY_CARD} {CARDS[card]}}}
            runtime_version {{major: 12 minor: 9}} dnn_version_info {{major: 9 minor: 10}}"""
        topology = xla_client.make_c_api_device_topology(
            api, target_config=description, topology="1x1x1"
        )
        (self._device,) = topology._make_compile_only_devices()
        self._host = xla_client.make_cpu_client()

    def compile(self, program: Program) -> Compiled:
        text = _jax.mlir.xla_computation_to_mlir_module(computation(with_aliases(program)))
        with tempfile.TemporaryDirectory() as folder, mlir.make_ir_context():
            executable = self._device.client.compile(
                ir.Module.parse(text),
                executable_devices=xla_client.DeviceList((self._device,)),
                compile_options=_options(folder),
            )
            optimized = next(Path(folder).glob("*after_optimizations.txt")).read_text()
        costs = _jax.hlo_module_cost_analysis(self._host, _hlo.hlo_module_from_text(optimized))
        peak = executable.get_compiled_memory_stats().peak_memory_in_bytes
        return Compiled(optimized, costs.get("bytes accessed", 0), peak)


def _options(dump_folder: str) -> Any:
    options = xla_client.CompileOptions()
    options.env_option_overrides = [
        ("xla_dump_to", dump_folder),
        ("xla_gpu_cuda_data_dir", _file_of("nvidia-cuda-nvcc-cu12", "nvidia/cuda_nvcc")),
        # Autotuning needs a device, and nothing else can choose Triton's products over cuBLAS.
        ("xla_gpu_autotune_level", 0),
        ("xla_gpu_enable_triton_gemm", False),
    ]
    return options


def _file_of(package: str, path: str) -> str:
    return str(importlib.metadata.distribution(package).locate_file(path))
