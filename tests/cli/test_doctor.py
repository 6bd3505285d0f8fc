import json

import tensorflow as tf

from keras_xla_guard._cli.main import main
from keras_xla_guard._compat import tf_internals
from keras_xla_guard._doctor import checks, examination


def test_a_healthy_machine_passes(capsys):
    assert main(["doctor", "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["passed"] and summary["machine"]["tensorflow"] == tf.__version__
    assert {each["check"] for each in summary["checks"]} == set(checks.CHECKS)
    assert not tf_internals.is_deterministic()


def test_a_miscompiled_op_is_a_fault_even_though_the_guard_hides_it(
    miscompile, monkeypatch, capsys
):
    miscompile("Tanh", lambda op, x: tf.sin(x))
    monkeypatch.setattr(examination, "CHECKS", {"Mask": checks.boolean_mask})
    assert main(["doctor"]) == 1
    assert "CPU:0  FAULT  Mask: " in capsys.readouterr().out
