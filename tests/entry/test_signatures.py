"""Editors and type checkers see the options, and the type of what is guarded."""

import dataclasses
import inspect
import subprocess
import sys

import pytest

from keras_xla_guard import XlaGuard, explain, guard
from keras_xla_guard._options import GuardOptions, Options

NAMES = [field.name for field in dataclasses.fields(Options)]


@pytest.mark.parametrize("entry", [guard, XlaGuard, explain])
def test_a_notebook_completes_the_options(entry):
    assert set(NAMES) <= set(inspect.signature(entry).parameters)
    assert list(GuardOptions.__annotations__) == NAMES


def test_a_type_checker_keeps_the_functions_type_and_checks_the_options(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "user.py").write_text(
        """
from keras_xla_guard import guard

@guard(mode="xla")
def step(x: float) -> int:
    return 1

reveal_type(guard(step))
guard(step, mode="fast")
"""
    )
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", str(tmp_path / "user.py")]
    said = subprocess.run(command, capture_output=True, text=True).stdout.replace("builtins.", "")
    assert 'Revealed type is "def (x: float) -> int"' in said and "user.py:9: error" in said
