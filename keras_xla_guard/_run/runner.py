"""Takes each step of one trace to the function that should run it."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import time
import traceback
from collections.abc import Callable, Hashable, Iterator
from typing import Protocol

import tensorflow as tf

from keras_xla_guard._compat import tf_internals
from keras_xla_guard._compat.tf_internals import FlatCall
from keras_xla_guard._options import Options
from keras_xla_guard._report.findings import Finding
from keras_xla_guard._report.functions import FunctionReport
from keras_xla_guard._report.report import StrictModeError
from keras_xla_guard._run import user_errors
from keras_xla_guard._run.describe import describe
from keras_xla_guard._run.engine import Engine
from keras_xla_guard._run.trace import Trace

_MOST_ROUTES = 1024


class Owner(Protocol):
    options: Options

    def admits(self, runner: Runner) -> bool: ...

    def announce(self) -> None: ...

    def publish(self, runner: Runner, is_final: bool) -> None: ...


class Runner:
    def __init__(self, trace: Trace, name: str, owner: Owner) -> None:
        self.trace, self.name, self._owner = trace, name, owner
        self.report = FunctionReport(name)
        self._lock = threading.RLock()
        # By op determinism and device scope, since a plan holds for one setting of each.
        self._engines: dict[Hashable, Engine] = {}
        self._routes: dict[Hashable, FlatCall] = {}
        self._fault: Finding | None = None
        self._seconds = 0.0
        self._published: Hashable = None

    def __call__(self, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        trace = self.trace
        if trace.streams.counters:
            trace.streams.rewind_if_reseeded()
            inputs = inputs + trace.streams.counters
        signature = tuple([tf_internals.shape_tuple(inputs[index]) for index in trace.unsized])
        setting = tf_internals.is_deterministic(), tf_internals.device_scope()
        route = self._routes.get((setting, signature)) or self._find_route(
            setting, signature, inputs
        )
        try:
            return route(inputs)
        except tf.errors.OpError as error:
            user_errors.clear_xla(error, trace.graph)
            raise

    def _find_route(
        self, setting: Hashable, signature: Hashable, inputs: list[tf.Tensor]
    ) -> FlatCall:
        if self._fault is None and (self._engines or self._owner.admits(self)):
            with self._thinking():
                route = self._plan_route(setting, signature, inputs)
                if route is not None:
                    return route
        engine = self._engines.get(setting)
        return self._gated(engine, signature) if engine and engine.is_pinned else self.trace.plain

    def _plan_route(
        self, setting: Hashable, signature: Hashable, inputs: list[tf.Tensor]
    ) -> FlatCall | None:
        engine = self._engines.get(setting)
        is_new = engine is None
        if engine is None:
            options = self._owner.options
            prepared, policy = self.trace.prepare(self.trace.target(inputs), options)
            engine = self._engines[setting] = Engine(
                prepared, policy, options, self._owner.announce
            )
        self._publish(engine, is_final=False)
        is_ready = (is_new or engine.is_direct) and self._mending(
            engine, lambda: engine.rehearse(inputs, signature)
        )
        self._publish(engine, is_final=is_ready or not engine.regions or bool(engine.notes))
        route: FlatCall
        if not engine.regions and not engine.is_pinned:
            route = self.trace.plain
        elif not engine.is_direct:
            route = self._gated(engine, signature)
        elif is_ready:
            route = engine.program
        else:
            return None
        if len(self._routes) >= _MOST_ROUTES:
            self._routes.clear()
        self._routes[setting, signature] = route
        return route

    def _gated(self, engine: Engine, signature: Hashable) -> FlatCall:
        call = engine.gated_call()

        def run(inputs: list[tf.Tensor]) -> list[tf.Tensor]:
            outputs = call(inputs)
            if outputs.pop().numpy() and self._fault is None:
                with self._thinking():
                    self._mending(engine, lambda: engine.learn(inputs, signature))
                    self._publish(engine, is_final=True)
            return outputs

        return run

    def _mending(self, engine: Engine, work: Callable[[], bool | None]) -> bool:
        plan = engine.plan
        try:
            return bool(work())
        finally:
            if engine.plan is not plan:
                self._routes.clear()

    @contextlib.contextmanager
    def _thinking(self) -> Iterator[None]:
        """The guard's own work. It applies nothing, so a fault in it costs only speed."""
        with self._lock, tf_internals.unobserved():
            start = time.perf_counter()
            try:
                yield
            except StrictModeError:
                self._routes.clear()
                self._published = None
                raise
            except Exception as error:
                self._give_up(error)
            finally:
                self._seconds += time.perf_counter() - start

    def _give_up(self, error: Exception) -> None:
        self._fault = fault_finding(error)
        self._routes.clear()
        for engine in self._engines.values():
            if engine.is_pinned:
                engine.close_all()
        self.report = FunctionReport(self.name, findings=(self._fault,))
        self._owner.publish(self, is_final=True)

    def _publish(self, engine: Engine, is_final: bool) -> None:
        state = id(engine.plan), engine.trials, len(engine.notes), is_final
        if state != self._published and (is_final or self._owner.options.mode == "strict"):
            self.report = dataclasses.replace(
                describe(self.name, engine), startup_seconds=self._seconds
            )
            self._owner.publish(self, is_final)
            self._published = state


def fault_finding(error: Exception) -> Finding:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{frame.filename.rpartition('/')[2]}:{frame.lineno}"
    return Finding("guard-fault", detail=f"{type(error).__name__} at {place}: {str(error)[:500]}")
