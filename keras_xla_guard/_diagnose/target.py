"""The device and the settings that a plan is made for."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping

import tensorflow as tf

from keras_xla_guard._graph.ir import Graph, Node, Value


@dataclasses.dataclass(frozen=True)
class Target:
    # Where ops go that name no device, in full.
    default_device: str
    deterministic: bool
    # Where each variable lives, by its position among the step's inputs.
    variable_devices: Mapping[int, str] = dataclasses.field(default_factory=dict)

    @property
    def device_type(self) -> str:
        return device_type(self.default_device)

    @property
    def queues_work(self) -> bool:
        """Whether a call returns before its work is done, so that reading a result is a wait."""
        return self.device_type != "CPU"

    @property
    def is_in_a_cluster(self) -> bool:
        return tf.DeviceSpec.from_string(self.default_device).job not in (None, "localhost")

    @property
    def host(self) -> str:
        return complete_device("/device:CPU:0", self.default_device)


@functools.cache
def device_type(device: str) -> str:
    return tf.DeviceSpec.from_string(device).device_type or ""


@functools.cache
def complete_device(device: str, default: str) -> str:
    given, fallback = tf.DeviceSpec.from_string(device), tf.DeviceSpec.from_string(default)
    if given.device_type not in (None, fallback.device_type) and given.device_index is None:
        given = given.replace(device_index=0)
    return fallback.make_merged_spec(given).to_string()


def is_present(device: str) -> bool:
    return _kind_and_index(device) in {
        _kind_and_index(each.name) for each in tf.config.list_logical_devices()
    }


@functools.cache
def _kind_and_index(device: str) -> tuple[str, int]:
    return device_type(device), tf.DeviceSpec.from_string(device).device_index or 0


def uses_tf32(device: str) -> bool:
    """Whether its float32 products keep only 10 bits, as on NVIDIA's GPUs from Ampere on."""
    config = tf.config.experimental
    if device_type(device) != "GPU" or not config.tensor_float_32_execution_enabled():
        return False
    # Each visible GPU is one logical device, unless the script has split it into several.
    gpus = [
        gpu
        for gpu in tf.config.get_visible_devices("GPU")
        for _ in tf.config.get_logical_device_configuration(gpu) or [gpu]
    ]
    index = _kind_and_index(device)[1]
    details = config.get_device_details(gpus[index]) if index < len(gpus) else {}
    return (details.get("compute_capability") or (0, 0)) >= (8, 0)


def _is_usable(default: str, device: str) -> bool:
    """Soft placement ignores a device that is absent, as for GPU code on a machine without one."""
    return device == default or is_present(device) or not tf.config.get_soft_device_placement()


def usable_device(device: str, default: str) -> str:
    """Where an op runs that asks for `device`, which may be partial or empty."""
    complete = complete_device(device, default)
    return complete if _is_usable(default, complete) else default


class Devices:
    """The device of every node, nested ones included."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self._target = target
        self._nodes: dict[Node, str] = {}
        self._is_usable = functools.cache(functools.partial(_is_usable, target.default_device))
        self._handles = {Value(graph.args[i]): each for i, each in target.variable_devices.items()}
        self._visit(graph, target.default_device)

    def __getitem__(self, node: Node) -> str:
        return self._nodes[node]

    def of_variable(self, handle: Value) -> str | None:
        return self._handles.get(handle)

    def _visit(self, graph: Graph, default: str) -> None:
        for node in graph.nodes:
            device = complete_device(node.device, default) if node.device else None
            if device and not self._is_usable(device):
                device = None
            self._nodes[node] = device or self._nearest(node, default)
            for body in node.bodies:
                for arg, operand in zip(body.args, node.operands, strict=True):
                    if operand in self._handles:
                        self._handles[Value(arg)] = self._handles[operand]
                self._visit(body, self._nodes[node])

    def _nearest(self, node: Node, default: str) -> str:
        """With several replicas, an op without a device stays beside its inputs."""
        near = [self._handles.get(value) for value in node.inputs]
        near += [self._nodes.get(value.node) for value in node.inputs if value.node.op != "Const"]
        alike = (d for d in near if d and device_type(d) == device_type(default))
        return next(alike, default)
