"""A region as XLA takes it, apart from the graph that it came from, so that it can be stored."""

from __future__ import annotations

import base64
import dataclasses
import hashlib
import json
from typing import Any

import numpy as np
import tensorflow as tf

from keras_xla_guard._compat import attributes, tf_internals
from keras_xla_guard._graph.definition import Definition, Form
from keras_xla_guard._graph.ir import BODY_ATTRS, Graph, Node, Value
from keras_xla_guard._rewrite.context import Requirements
from keras_xla_guard._rewrite.hidden_nans import tests_scaled_gradients
from keras_xla_guard._rewrite.lower import Lowered


@dataclasses.dataclass(frozen=True)
class XlaForm:
    # Without its nodes, which would keep their model alive.
    definition: Definition
    # These four are as in `Lowered`.
    used: list[int]
    constants: list[int]
    parameters: list[np.ndarray]
    can_fail_in_a_step: bool
    # Each op that a speed pass has replaced, by its place in the plain form, and its finding.
    sped_up: list[tuple[int, str]]

    @classmethod
    def of(cls, plain: Graph, lowered: Lowered, definition: Definition) -> XlaForm:
        places = {node.source: place for place, node in enumerate(plain.walk())}
        return cls(
            dataclasses.replace(definition, nodes={}),
            lowered.used,
            lowered.constants,
            lowered.parameters,
            lowered.can_fail_in_a_step,
            [(places[node], finding) for node, finding in lowered.sped_up],
        )

    def to_bytes(self) -> bytes:
        record = {
            **vars(self),
            "definition": [_to_text(proto) for proto in self.definition.protos],
            "parameters": [_to_text(tf.make_tensor_proto(each)) for each in self.parameters],
        }
        return json.dumps(record).encode()

    @classmethod
    def from_bytes(cls, content: bytes) -> XlaForm:
        record = json.loads(content)
        protos = [_from_text(tf_internals.function_def(), each) for each in record["definition"]]
        dtypes = tuple(tf.as_dtype(result.type) for result in protos[-1].signature.output_arg)
        tensors = [_from_text(tf_internals.attr_value().tensor, p) for p in record["parameters"]]
        record["definition"] = Definition(tuple(protos), Form.COMPILED, dtypes, {})
        record["parameters"] = [tf.make_ndarray(each) for each in tensors]
        return cls(**record)


def _to_text(proto: Any) -> str:
    return base64.b64encode(proto.SerializeToString()).decode()


def _from_text(like: Any, text: str) -> Any:
    return like.FromString(base64.b64decode(text))


def key_for(plain: Graph, requirements: Requirements, setting: str) -> str | None:
    """A hash of all that `lower` and `define` read, the value of each constant included.

    None if the requirements name ops, since the passes for those also look outside the region.
    """
    finite = requirements.finite
    if requirements.padded or requirements.unrewritten or (finite and finite.infinities):
        return None
    return hashlib.sha256(repr([requirements, setting, _digest(plain, {})]).encode()).hexdigest()


def _digest(graph: Graph, known: dict[Graph, str]) -> str:
    """`known` has the digests so far, since many ops share one rewrite."""
    if graph in known:
        return known[graph]
    digest, places = hashlib.sha256(), dict[Node, int]()

    def placed(values: list[Value]) -> list[tuple[int, int]]:
        return [(places[node], port) for node, port in values]

    for node in graph.args + graph.nodes:
        places[node] = len(places)
        edges = placed(node.inputs), placed(node.sizes), node.bucket and placed([node.bucket])
        names = sorted(node.attrs.keys() - BODY_ATTRS if node.bodies else node.attrs)
        attrs = [
            (name, node.attrs[name].SerializeToString(deterministic=True))
            for name in names
            if not attributes.is_private(name)
        ]
        facts = [
            (node.op, node.dtypes, node.shapes, edges, [places[each] for each in node.controls]),
            [(name, len(content)) for name, content in attrs],
            [_digest(body, known) for body in node.bodies],
            node.rewrite and node.rewrite._replace(graph=_digest(node.rewrite.graph, known)),  # type: ignore[arg-type]
            tests_scaled_gradients(node),
            (node.always_compiled, node.rule, bool(node.origin.layers), node.origin.is_gradient),
        ]
        digest.update(repr(facts).encode() + b"".join(content for _, content in attrs))
    digest.update(repr(placed(graph.results)).encode())
    known[graph] = digest.hexdigest()
    return known[graph]
