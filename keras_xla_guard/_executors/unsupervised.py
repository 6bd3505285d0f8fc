"""Runs a compiled step where no session looks into what it holds back."""

from __future__ import annotations

from typing import NamedTuple

from keras_xla_guard._executors.interface import Executor, Steps


class Unsupervised(NamedTuple):
    """Only a rewrite's condition can hold such a step back, and then `plain` makes it."""

    compiled: Executor
    plain: Executor

    def run(self, steps: Steps) -> int:
        if self.compiled.run(steps):
            steps.has_left_inputs = False
            return 1
        if isinstance(steps.held_back, Exception):
            steps.error = steps.held_back
            raise steps.error
        return self.plain.run(steps)
