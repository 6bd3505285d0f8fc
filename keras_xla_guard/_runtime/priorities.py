"""How urgent XLA is for a call, given the function's other traces.

A `tf.function` without a signature has a trace for each shape, and `max_shapes` counts those too.
"""

from __future__ import annotations

import weakref

import tensorflow as tf

from keras_xla_guard._compat.function_hooks import Role
from keras_xla_guard._graph.evaluate import byte_size
from keras_xla_guard._options import Options
from keras_xla_guard._report.findings import Finding
from keras_xla_guard._runtime.keys import unsized_places
from keras_xla_guard._runtime.step import Step, Unguarded
from keras_xla_guard._runtime.summary import Summary
from keras_xla_guard._runtime.trace import Trace
from keras_xla_guard._schedule.messages import Priority
from keras_xla_guard._schedule.policy import is_due_at_sight
from keras_xla_guard._trial.verify import shape_limit

# A batch this many times as large as any before may fit only under XLA.
_MUCH_LARGER = 1.5
_SHAPES_THAT_KEEP_CHANGING = 4


class Priorities:
    def __init__(self, options: Options, step: Step, defects: set[Finding]) -> None:
        """`defects` holds those of the installation, which a model's steps learn of together."""
        self._options, self._step, self._defects = options, step, defects
        self._seen, self._compiled = weakref.WeakSet[Trace](), weakref.WeakSet[Trace]()
        # For each role, the most bytes that a call's arguments have had.
        self._largest: dict[Role, int] = {}
        self._plain_cannot_run = False
        self._shapes: set[str] = set()

    def keeps_retracing(self, trace: Trace) -> bool:
        """Takes each new trace of the user's own function. A short last batch is no sign yet."""
        function = trace.function
        shapes = [each.shape for each in function.graph.inputs[: function.argument_count]]
        if len(self._shapes) < _SHAPES_THAT_KEEP_CHANGING and not unsized_places(function):
            self._shapes.add(repr(shapes))
        return len(self._shapes) >= _SHAPES_THAT_KEEP_CHANGING

    def is_first(self, role: Role) -> bool:
        return role not in self._largest

    def of(
        self, trace: Trace, role: Role, inputs: list[tf.Tensor]
    ) -> tuple[Priority, Finding | None]:
        finding, compiled = None, self._compiled
        if self._defects:
            return Priority.NEVER, None
        if trace not in compiled and len(compiled) >= self._options.max_shapes:
            return Priority.NEVER, shape_limit(self._options.max_shapes)
        if trace not in compiled and self._options.mode != "auto":
            # A plain sampler's place in its stream cannot move to another plan later.
            is_due = is_due_at_sight(1 + (trace in self._seen), len(compiled))
            self._seen.add(trace)
            if not (is_due or trace.has_pinned_streams):
                return Priority.NEVER, None
            compiled.add(trace)
        if len(compiled) > 2 and role is Role.WHOLE:
            finding = Finding("recompiled", detail="The function was traced for a new input.")
        return self._urgency(trace, role, inputs), finding

    def _urgency(self, trace: Trace, role: Role, inputs: list[tf.Tensor]) -> Priority:
        is_first = role not in self._largest
        if not (is_first or self._step.unguarded is Unguarded.XLA or trace.holds_compiled_code):
            return Priority.WHEN_EARNED
        size = sum(map(byte_size, inputs[: trace.function.argument_count]))
        if is_first or size > _MUCH_LARGER * self._largest[role]:
            self._largest[role] = size
            return Priority.WHEN_EARNED if is_first else Priority.NOW
        return Priority.NOW if self._plain_cannot_run else Priority.WHEN_EARNED

    def update(self, trace: Trace, summary: Summary) -> None:
        if summary.executable is not None:
            self._compiled.add(trace)
        self._defects.update(filter(None, [summary.defect]))
        self._plain_cannot_run |= not summary.plain_can_run
