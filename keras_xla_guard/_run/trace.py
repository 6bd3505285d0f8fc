"""One traced graph of a guarded function, read and ready to be planned."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import tensorflow as tf

from keras_xla_guard._compat import tf_internals
from keras_xla_guard._diagnose import hazards
from keras_xla_guard._diagnose.requests import requested_outside
from keras_xla_guard._diagnose.target import Target, complete_device
from keras_xla_guard._graph.emit import Function
from keras_xla_guard._options import Options
from keras_xla_guard._partition.plan import Policy
from keras_xla_guard._rewrite.prepare import Prepared, prepare
from keras_xla_guard._trace.importer import import_graph
from keras_xla_guard._trace.streams import Streams

# The training step of the largest keras.applications model has about a third as many.
MOST_OPS = 300_000


class Trace:
    def __init__(self, traced: Any, only_marked: bool = False) -> None:
        self.graph = import_graph(traced, MOST_OPS)
        self._only_marked = only_marked
        self.streams = Streams(self.graph)
        self.has_plain_streams = any(map(hazards.keeps_a_seeded_stream, self.graph.walk()))
        self.is_asynchronous = bool(tf.config.list_logical_devices("GPU"))
        self.matched_outside: set[str] = set()
        self.unsized = [
            index
            for index, arg in enumerate(self.graph.args)
            if arg.dtypes[0] not in (tf.resource, tf.variant)
            and not arg.shapes[0].is_fully_defined()
        ]

    @functools.cached_property
    def plain(self) -> Function:
        """The whole step without XLA, on the same random streams as every other plan."""
        return Function(self.graph, "plain")

    def target(self, inputs: list[tf.Tensor]) -> Target:
        default = tf.raw_ops.Neg(x=tf.constant(0.0)).device
        variables = {
            arg: complete_device(tensor.device, default)
            for arg, tensor in zip(self.graph.args, inputs, strict=True)
            if tensor.dtype == tf.resource
        }
        return Target(default, tf_internals.is_deterministic(), variables)

    def prepare(self, target: Target, options: Options) -> tuple[Prepared, Policy]:
        prepared = prepare(self.graph, target)
        excluded, matched = requested_outside(prepared.graph, options.outside, self._only_marked)
        self.matched_outside |= matched
        policy = Policy(excluded)
        if target.deterministic and options.determinism == "relax":
            pooling = (n for n in prepared.graph.walk() if n.op in hazards.NONDETERMINISTIC_POOLING)
            policy = dataclasses.replace(policy, relaxed=frozenset(pooling))
        return prepared, policy
