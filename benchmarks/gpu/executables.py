"""Compiles TensorFlow's HLO with JAX's copy of XLA."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jaxlib import _hlo, _jax, xla_client  # JAX has no public way in for HLO text.

from benchmarks.gpu.files import Noise, Program

jax.config.update("jax_enable_x64", True)


class Executable:
    """It updates variables in place, as TensorFlow has XLA do."""

    def __init__(self, program: Program, device: Any) -> None:
        self.program, self._device = program, device
        self._first_update = _first_update(program)
        aliased = computation(with_aliases(program))
        self._shapes = aliased.program_shape().parameter_shapes()
        module = _jax.mlir.xla_computation_to_mlir_module(aliased)
        self.loaded = device.client.compile_and_load(module, xla_client.DeviceList((device,)))

    def arrays(self, call: list[bytes | Noise]) -> list[np.ndarray]:
        rng, arrays = np.random.default_rng(0), []
        for given, shape in zip(call, self._shapes, strict=True):
            dtype, sizes = shape.numpy_dtype(), shape.dimensions()
            if isinstance(given, Noise):
                noise = rng.standard_normal(sizes, "float32") if given.deviation else 0
                arrays.append(np.full(sizes, given.mean + given.deviation * noise, dtype))
            else:
                arrays.append(np.frombuffer(given, dtype).reshape(sizes))
        return arrays

    def put(self, arrays: list[Any]) -> list[Any]:
        return jax.device_put(jax.tree.map(np.copy, arrays), self._device)

    def __call__(self, arguments: list[Any]) -> list[Any]:
        """Also leaves the new variables in `arguments`, ready for the next step."""
        results = self.loaded.execute_sharded(arguments).disassemble_into_single_device_arrays()
        results = [each[0] for each in results]
        for place, new in zip(self.program.updated, results[self._first_update :], strict=True):
            arguments[place] = new
        return results

    def flag(self, results: list[Any]) -> int:
        return int(results[self._first_update - 1]) if self.program.has_flag else 0


def with_aliases(program: Program) -> str:
    """TensorFlow's text leaves out which results share the memory of an argument."""
    aliases = ", ".join(
        f"{{{result}}}: ({argument}, {{}}, may-alias)"
        for result, argument in enumerate(program.updated, _first_update(program))
    )
    header, body = program.hlo.split("\n", 1)
    return f"{header}, input_output_alias={{ {aliases} }}\n{body}"


def _first_update(program: Program) -> int:
    result = computation(program.hlo).program_shape().result_shape()
    return len(result.tuple_shapes() if result.is_tuple() else [result]) - len(program.updated)


def computation(hlo: str) -> Any:
    return _hlo.XlaComputation(_hlo.hlo_module_from_text(hlo).as_serialized_hlo_module_proto())
