"""Lowers a region or a whole step for a GPU, and lines its inputs up with the HLO's."""

from __future__ import annotations

from collections.abc import Collection

import tensorflow as tf

from keras_xla_guard._build.by_value import by_value
from keras_xla_guard._build.region import Region
from keras_xla_guard._compat.compiler_ir import function_ir
from keras_xla_guard._compat.dry_calls import variable_spec
from keras_xla_guard._graph.definition import Form, define
from keras_xla_guard._graph.function import Function
from keras_xla_guard._graph.handles import read
from keras_xla_guard._graph.ir import Graph, Value, written_handles
from keras_xla_guard._graph.variables import variable_dtypes

GPU = "/device:GPU:0"


class Call:
    """`constants` are the places of the inputs that XLA compiles in, and so does not take."""

    def __init__(self, graph: Graph, inputs: list[tf.Tensor], constants: Collection[int]) -> None:
        self._graph = graph
        used_as = variable_dtypes(graph)
        self._dtypes = {
            place: used_as[place] or variable_spec(each).dtype
            for place, each in enumerate(inputs)
            if each.dtype == tf.resource
        }
        self._contents = [
            read(each, self._dtypes[place]) if place in self._dtypes else each
            for place, each in enumerate(inputs)
        ]
        taken = [place for place in range(len(inputs)) if place not in constants]
        handles = written_handles(graph.nodes)
        written = [place for place, arg in enumerate(graph.args) if Value(arg) in handles]
        self.arguments = [self._contents[place] for place in taken]
        self.updated = [taken.index(place) for place in written]
        self.handles = [inputs[place] for place in written]

    @classmethod
    def of(cls, region: Region, inputs: list[tf.Tensor]) -> Call:
        constants = [region.lowered.used.index(index) for index in region.lowered.constants]
        return cls(region.lowered.graph, region.xla_inputs(inputs), constants)

    def hlo(self) -> str:
        graph = by_value(self._graph, self._dtypes)
        function = Function(define(graph, "region", Form.COMPILED_READABLY))
        return function_ir(function.name, self._contents, "hlo", tf.zeros([]).device, "GPU")
