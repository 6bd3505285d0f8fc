"""One plan of one trace, as a function to call for each signature."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Protocol

import tensorflow as tf

from keras_xla_guard._compat.tf_internals import FlatCall
from keras_xla_guard._run.engine import Engine


class Host(Protocol):
    def think(self, work: Callable[[], object]) -> None: ...

    def plan_changed(self) -> None: ...

    def progressed(self, is_final: bool) -> None: ...


class Lane:
    def __init__(self, engine: Engine, plain: Callable[[], FlatCall], host: Host) -> None:
        self.engine, self._plain, self._host = engine, plain, host
        self._is_new = True

    def route(self, inputs: list[tf.Tensor], signature: Hashable) -> FlatCall | None:
        """None means that this step runs plain, and that a later one like it may not."""
        engine, is_ready = self.engine, False
        self._host.progressed(is_final=False)
        if self._is_new or engine.is_direct:
            is_ready = self._mending(lambda: engine.rehearse(inputs, signature))
            self._is_new = False
        self._host.progressed(is_final=is_ready or not engine.regions or bool(engine.notes))
        if not engine.regions and not engine.is_pinned:
            return self._plain()
        if not engine.is_direct:
            return self.gated(signature)
        if is_ready:
            return engine.program
        return self._plain() if engine.takes_no_more_shapes else None

    def gated(self, signature: Hashable) -> FlatCall:
        call = self.engine.gated_call()

        def learn(inputs: list[tf.Tensor]) -> None:
            self._mending(lambda: self.engine.learn(inputs, signature))
            self._host.progressed(is_final=True)

        def run(inputs: list[tf.Tensor]) -> list[tf.Tensor]:
            outputs = call(inputs)
            if outputs.pop().numpy():
                self._host.think(lambda: learn(inputs))
            return outputs

        return run

    def _mending(self, work: Callable[[], bool | None]) -> bool:
        plan = self.engine.plan
        try:
            return bool(work())
        finally:
            if self.engine.plan is not plan:
                self._host.plan_changed()
