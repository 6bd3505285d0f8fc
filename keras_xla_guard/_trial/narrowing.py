"""Finds the op behind a mismatch, by giving each plain op the inputs that XLA gave its own."""

from __future__ import annotations

import dataclasses
import functools

import tensorflow as tf

from keras_xla_guard._build.region import Region
from keras_xla_guard._graph.evaluate import interpret, run_node
from keras_xla_guard._graph.ir import Node, Value, written_handles
from keras_xla_guard._partition.plan import Plan
from keras_xla_guard._trial.comparison import Digest, Jitter, Precision, disagreements, worst_pair
from keras_xla_guard._trial.copies import Copies
from keras_xla_guard._trial.verdicts import Failed

_UNEXPLAINED = Failed(
    "wrong-result", "Its results differed from the plain graph's.", may_be_chance=True
)


class _Found(Exception):
    def __init__(self, node: Node, detail: str) -> None:
        self.verdict = Failed("wrong-result", detail, node.source)


def find_wrong_op(
    region: Region, inputs: list[tf.Tensor], plan: Plan, precision: Precision, actual: list[Digest]
) -> Failed | None:
    """None means that every op is right, and the mismatch is rounding that the step amplifies."""
    visible = [
        value
        for node in region.plan.nodes
        for value in node.outputs
        if value.dtype not in (tf.resource, tf.variant, tf.string)
        and value not in plan.padded_values
    ]
    outputs = list(dict.fromkeys(region.plan.outputs + visible))
    opened = Region(dataclasses.replace(region.plan, outputs=outputs), region.padded)
    try:
        in_xla, in_plain = Copies(region, inputs), Copies(region, inputs)
        seen = dict(zip(outputs, opened.run_compiled(in_xla.inputs)[0], strict=True))
        with tf.device(region.plan.colour.device):
            interpret(region.graph, in_plain.inputs, functools.partial(_check, seen, precision))
        _check_variables(region, in_plain, in_xla, precision)
    except _Found as found:
        return found.verdict
    except tf.errors.OpError:
        return _UNEXPLAINED
    # Showing every value changes how XLA fuses ops, which might have hidden the fault.
    digests = [Digest.of(seen[value]) for value in region.plan.outputs]
    digests += [Digest.of(in_xla.after(index), old) for index, old in in_xla.before.items()]
    return _UNEXPLAINED if disagreements(digests, actual, precision) else None


def _check(
    seen: dict[Value, tf.Tensor], precision: Precision, node: Node, inputs: list[tf.Tensor]
) -> list[tf.Tensor]:
    outputs = list(run_node(node, inputs))
    from_xla = {p: seen[v] for p in range(len(outputs)) if (v := Value(node.source, p)) in seen}
    ports = list(from_xla)

    def run_jittered(run: int) -> list[Digest]:
        jitter = Jitter(precision, run)
        moved = run_node(node, [jitter(tensor) for tensor in inputs])
        return [Digest.of(moved[port]) for port in ports]

    wrong = disagreements(
        [Digest.of(outputs[port]) for port in ports],
        [Digest.of(from_xla[port]) for port in ports],
        precision,
        None if node.has_effect else run_jittered,
    )
    if wrong:
        raise _Found(node, worst_pair(outputs[ports[wrong[0]]], from_xla[ports[wrong[0]]]))
    return [from_xla.get(port, output) for port, output in enumerate(outputs)]


def _check_variables(
    region: Region, in_plain: Copies, in_xla: Copies, precision: Precision
) -> None:
    for index, old in in_plain.before.items():
        expected, actual = in_plain.after(index), in_xla.after(index)
        if disagreements([Digest.of(expected, old)], [Digest.of(actual, old)], precision):
            handle = Value(region.graph.args[index])
            writers = [node for node in region.graph.nodes if handle in written_handles([node])]
            raise _Found(writers[-1], worst_pair(expected, actual))
