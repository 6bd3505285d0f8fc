"""Hand-drawn graphs, for testing a stage without tracing or compiling anything."""

import tensorflow as tf

from keras_xla_guard._diagnose.target import Target
from keras_xla_guard._graph.builder import Builder
from keras_xla_guard._graph.ir import Graph, Value, argument
from keras_xla_guard._partition.plan import Policy, RegionPlan
from keras_xla_guard._partition.planner import make_plan
from keras_xla_guard._rewrite.prepare import prepare

CPU = "/job:localhost/replica:0/task:0/device:CPU:0"


def draw(*lines, results):
    """Each line is `name = Op input ...`. `x` is the data, and `v` a variable."""
    args = {"x": argument(tf.float32, [3]), "v": argument(tf.resource, [3])}
    graph, nodes = Graph(list(args.values()), [], []), dict(args)
    for line in lines:
        name, _, op, *inputs = line.split()
        after = [nodes[each[1:]] for each in inputs if each.startswith("^")]
        values = [Value(nodes[each]) for each in inputs if not each.startswith("^")]
        attrs = {"dtype": tf.float32} if op == "ReadVariableOp" else {}
        node = nodes[name] = Builder(graph.nodes).node(op, *values, after=after, **attrs)
        node.name, node.shapes = name, [tf.TensorShape([3])] * len(node.dtypes)
    graph.results = [Value(nodes[name]) for name in results.split()]
    return prepare(graph, Target(CPU, False, {1: CPU}))


def named(prepared, name):
    return next(node for node in prepared.graph.nodes if node.name == name)


def stages(prepared, policy=None):
    """The plan in order: a list of names for each region, and a name for each op outside."""
    plan = make_plan(prepared, policy or Policy())
    return [
        [node.name for node in unit.nodes] if isinstance(unit, RegionPlan) else unit.name
        for unit in plan.schedules[prepared.graph]
    ]
