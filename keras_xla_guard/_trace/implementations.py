"""Chooses among the implementations of one function by device, as Grappler does.

Keras 2 traces an LSTM or GRU as a loop, and registers a twin that calls cuDNN. Grappler swaps that
in on a GPU, but not once the call is inlined. The two differ in speed, and at masked time steps.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from keras_xla_guard._compat import attributes
from keras_xla_guard._compat.function_library import definitions_in
from keras_xla_guard._graph.ir import Graph, Node, Value, argument
from keras_xla_guard._graph.origin import Origin

_INTERFACE, _PREFERRED_DEVICE = "api_implements", "api_preferred_device"
_BACKWARD_FUNCTION = "backward_function_name"


class _Implementation(NamedTuple):
    interface: bytes
    device_type: str
    # For a gradient, the forward function returns the values that the backward one takes last.
    is_forward: bool = False
    is_backward: bool = False

    @classmethod
    def of(cls, attrs: Any) -> _Implementation | None:
        if _INTERFACE not in attrs or _PREFERRED_DEVICE not in attrs:
            return None
        device_type = attrs[_PREFERRED_DEVICE].s.decode()
        roles = _BACKWARD_FUNCTION in attrs, attributes.FORWARD_FUNCTION in attrs
        return cls(attrs[_INTERFACE].s, device_type, *roles)


def is_an_implementation(attrs: Any) -> bool:
    return _Implementation.of(attrs) is not None


def has_a_twin_for_gpus(graph: Any, attrs: Any) -> bool:
    """A loaded SavedModel leaves the twin in the runtime, and out of the graph that calls."""
    own = _Implementation.of(attrs)
    return own is not None and _find(graph, _Implementation(own.interface, "GPU")) is not None


def is_ambiguous(graph: Any) -> bool:
    """Whether it has gradients for a nested or persistent tape, or of a higher order.

    Those claim the interface of the usual ones, and Grappler then swaps all calls, some or none.
    """
    signatures: dict[_Implementation, Any] = {}
    for definition in definitions_in(graph):
        if (found := _Implementation.of(definition.attr)) is None:
            continue
        if found in signatures or (found.is_forward and found.is_backward):
            return True
        signatures[found] = definition.signature
    for found, signature in signatures.items():
        forward = signatures.get(found._replace(is_forward=True, is_backward=False))
        # The usual one takes a gradient for each result, and then each saved value.
        if found.is_backward and not (
            forward and len(forward.output_arg) == len(signature.input_arg)
        ):
            return True
    return False


def _find(graph: Any, wanted: _Implementation) -> Any:
    """The signature of that function, or None."""
    found = (each for each in definitions_in(graph) if _Implementation.of(each.attr) == wanted)
    return next((each.signature for each in found), None)


# Inlines the named function on these inputs, and returns all its outputs.
Inline = Callable[[str, list[Value]], list[Value]]


class Selector:
    """Serves one import."""

    def __init__(self, device_type_of: Callable[[str], str]) -> None:
        """`device_type_of` tells where an op runs that asks for a device, or for none."""
        self._device_type_of = device_type_of
        # Placeholders stand for what a replaced forward function would have saved. Each has all
        # that its replacement saves.
        self._saved: dict[Node, list[Value]] = {}

    def swap(self, call: Node, attrs: Any, inline: Inline) -> list[Value] | None:
        """The outputs of a call of the function with `attrs`, or None if it is to stay."""
        traced, graph = _Implementation.of(attrs), call.origin.op.graph
        if traced is None:
            return None
        wanted = traced._replace(device_type=self._device_type_of(_requested_device(call.origin)))
        twin = None if wanted == traced else _find(graph, wanted)
        if twin is None:
            return None
        if wanted.is_backward:
            saved = self._saved.get(call.inputs[-1].node)
            if saved is None:
                return None
            gradients = call.inputs[: len(twin.input_arg) - len(saved)]
            return inline(twin.name, gradients + saved)
        outputs = inline(twin.name, call.inputs)
        count = len(_find(graph, _Implementation(wanted.interface, wanted.device_type)).output_arg)
        placeholders = [argument(value.dtype, value.shape) for value in call.outputs[count:]]
        self._saved.update(dict.fromkeys(placeholders, outputs[count : len(twin.output_arg)]))
        return outputs[:count] + [Value(each) for each in placeholders]

    def is_consistent(self, graph: Graph) -> bool:
        """False if saved values leave a loop, a branch or the function on their way to the
        gradient. Grappler swaps nothing there either.
        """
        used = [value for node in graph.walk() for value in node.inputs]
        used += [value for inner in graph.graphs() for value in inner.results]
        return not any(value.node in self._saved for value in used)


def _requested_device(origin: Origin | None) -> str:
    """That of the call, or of the nearest call, loop or branch around it that names one."""
    while origin is not None and origin.op is not None:
        if origin.op.device:
            return origin.op.device
        origin = origin.caller
    return ""
