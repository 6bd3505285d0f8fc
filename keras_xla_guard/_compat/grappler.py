"""Runs Grappler, TensorFlow's graph optimizer, by its private names."""

from __future__ import annotations

import importlib
from typing import Any

import tensorflow as tf

from keras_xla_guard._compat import attributes, tf_internals


def optimize(graph: Any, fetches: list[str]) -> Any:
    """The `GraphDef` with its arithmetic simplified as in a plain call, and each node's shapes."""
    clusters, optimizer = (
        importlib.import_module(f"tensorflow.python.grappler.{name}")
        for name in ("cluster", "tf_optimizer")
    )
    devices = importlib.import_module("tensorflow.core.protobuf.device_properties_pb2")
    settings = tf.compat.v1.ConfigProto.FromString(tf_internals.call_options(True)["config_proto"])
    passes = settings.graph_options.rewrite_options
    # These fuse ops into kernels that XLA lacks, and change no rounding.
    passes.remapping = passes.layout_optimizer = passes.OFF
    passes.memory_optimization, passes.min_graph_nodes = passes.NO_MEM_OPT, -1
    whole = tf.compat.v1.MetaGraphDef(graph_def=graph)
    whole.collection_def["train_op"].node_list.value.extend(fetches)
    # Without a device of its own making, Grappler would open a session on the real ones.
    host = devices.NamedDevice(name="/device:CPU:0", properties={"type": "CPU"})
    optimized = optimizer.OptimizeGraph(settings, whole, cluster=clusters.Cluster(devices=[host]))
    for node in optimized.node:
        node.attr.pop(attributes.OUTPUT_SHAPES, None)
    with tf.Graph().as_default() as inferred:
        tf.graph_util.import_graph_def(optimized, name="")
    return inferred.as_graph_def(add_shapes=True)
