"""Takes each step of one trace to the function that should run it."""

from __future__ import annotations

import threading
import time
import traceback
from collections.abc import Callable, Hashable
from typing import Protocol

import tensorflow as tf

from keras_xla_guard._choose.candidates import Choice
from keras_xla_guard._compat import keras_internals, tf_internals
from keras_xla_guard._compat.tf_internals import FlatCall
from keras_xla_guard._options import Options
from keras_xla_guard._report.findings import Finding
from keras_xla_guard._report.functions import FunctionReport
from keras_xla_guard._report.report import StrictModeError
from keras_xla_guard._run import user_errors
from keras_xla_guard._run.collector import collector_paused
from keras_xla_guard._run.plans import Plans
from keras_xla_guard._run.trace import Trace

_MOST_ROUTES = 1024
# Between races, one step in this many is timed. A prime, since shapes often come in cycles.
_TIMING_STRIDE = 17


class Owner(Protocol):
    options: Options
    # Steps so far, over all the function's traces.
    calls: int

    def admits(self, runner: Runner) -> bool: ...

    def announce(self) -> None: ...

    def publish(self, runner: Runner, is_final: bool) -> None: ...


class Runner:
    def __init__(self, trace: Trace, name: str, owner: Owner) -> None:
        self.trace, self.name, self._owner = trace, name, owner
        self.announce = owner.announce
        # The time spent on anything but steps.
        self.seconds = 0.0
        self._lock = threading.RLock()
        # By op determinism and device scope, since a plan holds for one setting of each.
        self._plans: dict[Hashable, Plans] = {}
        self._latest: Plans | None = None
        # For each setting and signature once the choice is made, and for each plan before that.
        self._routes: dict[Hashable, FlatCall] = {}
        self._between_races: dict[Hashable, FlatCall] = {}
        self._fault: Finding | None = None
        self._published: object = None
        self.calls, self._calls_before = 0, owner.calls - 1
        self._thinking_since = 0.0

    def __call__(self, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        trace = self.trace
        self.calls += 1
        if trace.streams.counters:
            trace.streams.rewind_if_reseeded()
            inputs = inputs + trace.streams.counters
        signature = tuple([tf_internals.shape_tuple(inputs[index]) for index in trace.unsized])
        setting = tf_internals.is_deterministic(), tf_internals.device_scope()
        route = self._routes.get((setting, signature))
        if route is None and self.calls % _TIMING_STRIDE:
            route = self._between_races.get((setting, signature))
        route = route or self._find(setting, signature, inputs)
        try:
            return route(inputs)
        except tf.errors.OpError as error:
            user_errors.clear_xla(error, trace.graph)
            raise

    def _find(self, setting: Hashable, signature: Hashable, inputs: list[tf.Tensor]) -> FlatCall:
        found: list[FlatCall] = []
        if self._plans or self._owner.admits(self):
            self.think(lambda: found.append(self._plan(setting, signature, inputs)))
        if found:
            return found[0]
        lanes = self._plans[setting].lanes.values() if setting in self._plans else ()
        pinned = [lane for lane in lanes if lane.engine.is_pinned]
        return pinned[0].gated(signature) if pinned else self.trace.plain

    def _plan(self, setting: Hashable, signature: Hashable, inputs: list[tf.Tensor]) -> FlatCall:
        if setting not in self._plans:
            target = self.trace.target(inputs)
            self._plans[setting] = Plans(self.trace, target, self._owner.options, self)
        plans = self._latest = self._plans[setting]
        choice = plans.choose()
        key = (setting, signature) if plans.is_settled else (setting, signature, choice)
        route = self._routes.get(key)
        if route is None:
            route = (
                self.trace.plain if choice is None else plans.lane(choice).route(inputs, signature)
            )
            if len(self._routes) >= _MOST_ROUTES:
                self.plan_changed()
            if route is not None:
                self._routes[key] = route
        if plans.is_racing or plans.is_settled:
            self._between_races.clear()
        elif route is not None and plans.tuner is not None and plans.tuner.is_waiting:
            self._between_races[setting, signature] = route
        if choice is None and (plans.is_settled or self.calls <= 4):
            self.progressed(is_final=True)
        route = route or self.trace.plain
        return self._timed(route, plans, choice, signature) if not plans.is_settled else route

    def _timed(
        self, route: FlatCall, plans: Plans, choice: Choice, signature: Hashable
    ) -> FlatCall:
        tuner = plans.tuner
        if tuner is None:
            return route

        def record(seconds: float) -> None:
            if tuner.record(choice, signature, seconds):
                self.plan_changed()
                self.progressed(is_final=True)

        def run(inputs: list[tf.Tensor]) -> list[tf.Tensor]:
            waits = self.trace.is_asynchronous
            if waits:
                tf.test.experimental.sync_devices()
            start, spent = time.perf_counter(), self.seconds
            outputs = route(inputs)
            if waits:
                tf.test.experimental.sync_devices()
            seconds = time.perf_counter() - start - (self.seconds - spent)
            self.think(lambda: record(max(seconds, 1e-7)))
            return outputs

        return run

    def calls_left(self) -> float | None:
        """Of the running Keras loop, for this trace: a short last batch has a trace of its own."""
        planned = keras_internals.planned_calls()
        share = self.calls / max(self._owner.calls - self._calls_before, self.calls)
        return None if planned is None else planned * share

    def think(self, work: Callable[[], object]) -> None:
        """Do the guard's own work. It applies nothing, so a fault in it costs only speed."""
        if self._fault is not None:
            return
        with self._lock, tf_internals.unobserved(), collector_paused():
            self._thinking_since = time.perf_counter()
            try:
                work()
            except StrictModeError:
                self.plan_changed()
                self._published = None
                raise
            except Exception as error:
                self._give_up(error)
            finally:
                self._count_time()

    def _count_time(self) -> None:
        now = time.perf_counter()
        self.seconds, self._thinking_since = self.seconds + now - self._thinking_since, now

    def _give_up(self, error: Exception) -> None:
        self._fault = fault_finding(error)
        self.plan_changed()
        for lane in (lane for plans in self._plans.values() for lane in plans.lanes.values()):
            if lane.engine.is_pinned:
                lane.engine.close_all()
        self._owner.publish(self, is_final=True)

    def plan_changed(self) -> None:
        self._routes.clear()
        self._between_races.clear()

    def progressed(self, is_final: bool) -> None:
        plans = self._latest
        is_final = is_final and plans is not None and not plans.is_racing
        state = plans and (plans.progress(), is_final)
        if plans is not None and state != self._published:
            self._count_time()
            if is_final:
                plans.remember()
            self._owner.publish(self, is_final)
            self._published = state

    @property
    def report(self) -> FunctionReport:
        with self._lock:
            if self._fault is not None or self._latest is None:
                return FunctionReport(self.name, findings=tuple(filter(None, [self._fault])))
            return self._latest.report()


def fault_finding(error: Exception) -> Finding:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{frame.filename.rpartition('/')[2]}:{frame.lineno}"
    return Finding("guard-fault", detail=f"{type(error).__name__} at {place}: {str(error)[:500]}")
