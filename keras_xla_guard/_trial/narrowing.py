"""Finds the op behind a mismatch, by giving each plain op the inputs that XLA gave its own.

XLA has to return every value for that, so the region is taken in segments, each of which needs
about as much memory as the plain step does.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence

import tensorflow as tf

from keras_xla_guard._build.region import Region
from keras_xla_guard._graph.evaluate import byte_size, interpret, run_node
from keras_xla_guard._graph.ir import VARIABLE_READS, Node, Value, written_handles
from keras_xla_guard._partition.plan import Plan
from keras_xla_guard._reproduce.evidence import Evidence, as_kept
from keras_xla_guard._rewrite.checks import NOT_FINITE
from keras_xla_guard._rewrite.thresholds import ARITHMETIC
from keras_xla_guard._trial.agreement import Expected
from keras_xla_guard._trial.cancellation import stop_if_cancelled
from keras_xla_guard._trial.comparison import (
    Digest,
    Jitter,
    Precision,
    disagreements,
    unexplained,
    worst_pair,
)
from keras_xla_guard._trial.copies import Copies
from keras_xla_guard._trial.evidence import evidence_of
from keras_xla_guard._trial.mappings import has_room_for_code
from keras_xla_guard._trial.outcomes import OUT_OF_MEMORY_ERRORS, Failed, Fault
from keras_xla_guard._trial.rounding import rounding_of_terms

_UNEXPLAINED = Failed(
    Fault.WRONG_RESULT, "Its results differed from the plain graph's.", may_be_chance=True
)
# Each segment costs a compilation, so a small step is not cut up.
_LEAST_SEGMENT_BYTES = 64 << 20


class _Found(Exception):
    def __init__(self, node: Node, detail: str, evidence: Evidence) -> None:
        self.failure = Failed(Fault.WRONG_RESULT, detail, node, evidence=evidence)


class _EndlessLoop(Exception):
    """A NaN has reached a loop's condition, so a plain loop on XLA's values might never end."""


def find_wrong_op(
    region: Region, plan: Plan, expected: Expected, suspects: Sequence[int]
) -> Failed | None:
    """None means that every op is right, and the mismatch is rounding that the step amplifies."""
    if not has_room_for_code(region.plan.colour.device):
        return _UNEXPLAINED
    try:
        with tf.device(region.plan.colour.device):
            narrowing = _Narrowing(region, expected.inputs, plan)
            in_segments = narrowing.run()
    except _Found as found:
        return found.failure
    except OUT_OF_MEMORY_ERRORS:
        raise
    except (tf.errors.OpError, _EndlessLoop):
        return _UNEXPLAINED
    # Returning every value changes how XLA fuses ops, which might have hidden the fault.
    still_off = disagreements(expected.digests, in_segments, narrowing.precision)
    return None if set(suspects) <= set(still_off) else _UNEXPLAINED


class _Narrowing:
    def __init__(self, region: Region, inputs: list[tf.Tensor], plan: Plan) -> None:
        self._region, self._inputs, self._plan = region, inputs, plan
        self.precision = Precision.lowest_in(region.graph.walk(), region.plan.colour.device)
        self._sizes, peak = _value_sizes(region, inputs)
        self._budget = max(peak, _LEAST_SEGMENT_BYTES)
        self._in_xla, self._in_plain = (Copies.for_region(region, inputs) for _ in range(2))
        self._values = dict(zip(region.inputs, self._in_plain.inputs, strict=True))
        pairs = zip(region.inputs, self._in_xla.inputs, strict=True)
        self._xla_handles = {value: tensor for value, tensor in pairs if value.dtype == tf.resource}
        nodes = region.plan.nodes
        self._last_use = {v: place for place, node in enumerate(nodes) for v in node.dependencies}
        self._last_use.update(dict.fromkeys(region.plan.outputs, len(nodes)))

    def run(self) -> list[Digest]:
        """Raises `_Found`, or returns the digests of what the segments have computed."""
        nodes = self._region.plan.nodes
        for start, end in self._segments():
            seen = self._run_in_xla(nodes[start:end], end)
            for place in range(start, end):
                self._check(nodes[place], seen)
                for value in nodes[place].dependencies + nodes[place].outputs:
                    if self._last_use.get(value, place) == place:
                        self._values.pop(value, None)
        self._check_variables()
        return self._in_xla.digests([self._values[value] for value in self._region.plan.outputs])

    def _can_leave_xla(self, value: Value) -> bool:
        is_data = value.dtype not in (tf.resource, tf.variant, tf.string)
        return is_data and value not in self._plan.padded_values

    def _segments(self) -> Iterator[tuple[int, int]]:
        nodes, start, held, tied_until = self._region.plan.nodes, 0, 0, -1
        for place, node in enumerate(nodes):
            size = sum(self._sizes.get(value, 0) for value in node.outputs)
            if held and held + size > self._budget and tied_until < place:
                yield start, place
                start, held = place, 0
            held += size
            hidden = (value for value in node.outputs if not self._can_leave_xla(value))
            tied_until = max([tied_until, *(self._last_use.get(v, place) for v in hidden)])
        yield start, len(nodes)

    def _run_in_xla(self, nodes: list[Node], end: int) -> dict[Value, tf.Tensor]:
        visible = [value for node in nodes for value in node.outputs if self._can_leave_xla(value)]
        shown, room = [], self._budget
        # A loop and its gradient cannot be parted, so a segment may hide its largest values.
        for value in sorted(visible, key=lambda value: self._sizes.get(value, 0)):
            room -= self._sizes.get(value, 0)
            if room >= 0 or self._last_use.get(value, 0) >= end:
                shown.append(value)
        part = self._region.part(nodes, shown)
        inputs = [
            self._xla_handles[v] if v in self._xla_handles else self._values[v] for v in part.inputs
        ]
        stop_if_cancelled()
        outputs, flag = part.run_compiled(inputs)
        if flag == NOT_FINITE:
            raise _EndlessLoop
        return dict(zip(shown, outputs, strict=True))

    def _check(self, node: Node, seen: dict[Value, tf.Tensor]) -> None:
        if node.op == "NoOp":
            return
        inputs = [
            self._values[v] if v in self._values else run_node(v.node, [])[0] for v in node.inputs
        ]
        outputs = list(run_node(node, inputs))
        from_xla = {value.port: seen.pop(value) for value in node.outputs if value in seen}
        ports = list(from_xla)

        expected = [Digest.of(outputs[port]) for port in ports]
        actual = [Digest.of(from_xla[port]) for port in ports]

        def with_moved_inputs(level: int) -> list[Digest]:
            moved = run_node(node, list(map(Jitter(self.precision, level), inputs)))
            return [Digest.of(moved[port]) for port in ports]

        wrong = disagreements(expected, actual, self.precision)
        if wrong and not node.has_effect:
            leeway = rounding_of_terms(node, inputs, self.precision)
            wrong = [place for place in wrong if expected[place].distance(actual[place]) > leeway]
            runs = (functools.partial(with_moved_inputs, level) for level in Jitter.LEVELS)
            wrong = unexplained(wrong, expected, actual, runs)
        if node.is_exact and node.op in ARITHMETIC:
            wrong = [i for i, digest in enumerate(expected) if digest.distance(actual[i])]
        if wrong and node.op in VARIABLE_READS:
            earlier = self._region.plan.nodes[: self._region.plan.nodes.index(node)]
            self._blame_writer(node.inputs[0], earlier, outputs[0], from_xla[0])
        if wrong:
            given = dict(zip(node.inputs, map(as_kept, inputs), strict=True))
            detail = worst_pair(outputs[ports[wrong[0]]], from_xla[ports[wrong[0]]])
            raise _Found(node, detail, Evidence((node,), given))
        self._values.update({v: from_xla.get(v.port, outputs[v.port]) for v in node.outputs})

    def _check_variables(self) -> None:
        for index, old in self._in_plain.before.items():
            expected, actual = self._in_plain.after(index), self._in_xla.after(index)
            if disagreements([Digest.of(expected, old)], [Digest.of(actual, old)], self.precision):
                handle = self._region.inputs[index]
                self._blame_writer(handle, self._region.plan.nodes, expected, actual)

    def _blame_writer(
        self, handle: Value, nodes: list[Node], expected: tf.Tensor, actual: tf.Tensor
    ) -> None:
        writers = [node for node in nodes if handle in written_handles([node])]
        if writers:
            evidence = evidence_of(self._region, self._inputs, writers[-1:])
            raise _Found(writers[-1], worst_pair(expected, actual), evidence)


def _value_sizes(region: Region, inputs: list[tf.Tensor]) -> tuple[Mapping[Value, int], int]:
    """The bytes of each value in a plain run, and the most that it holds at once."""
    sizes: dict[Value, int] = {}

    def note(node: Node, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        outputs = run_node(node, tensors)
        sizes.update(zip(node.source.outputs, map(byte_size, outputs), strict=True))
        return outputs

    interpret(region.graph, Copies.for_region(region, inputs).inputs, note)
    last_user = {value: node for node in region.plan.nodes for value in node.inputs}
    held = peak = 0
    for node in region.plan.nodes:
        held += sum(sizes.get(value, 0) for value in node.outputs if value in last_user)
        peak = max(peak, held)
        held -= sum(sizes.get(value, 0) for value in set(node.inputs) if last_user[value] is node)
    return sizes, peak
