import ctypes
import json
import types

import pytest
import tensorflow as tf

from keras_xla_guard._cli.main import main
from keras_xla_guard._compat import tf_internals
from keras_xla_guard._doctor import checks, cuda, examination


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


BUILT = cuda.Build((12, 5), (9, 3), ((6, 0), (7, 0), (8, 0), (8, 9), (9, 0)))


@pytest.fixture
def compare(monkeypatch):
    def results(card, cudnn=90300, built=BUILT):
        def open_library(name):
            if cudnn is None:
                raise OSError(name)
            return types.SimpleNamespace(cudnnGetVersion=lambda: cudnn)

        monkeypatch.setattr(tf.test, "is_built_with_cuda", lambda: True)
        monkeypatch.setattr(cuda, "build", lambda: built)
        monkeypatch.setattr(ctypes, "CDLL", open_library)
        return list(examination.comparisons("GPU:0", {"compute_capability": card}))

    return results


@pytest.mark.parametrize(
    ("card", "built", "passed", "words"),
    [
        ((7, 5), BUILT, True, "has 7.5, and TensorFlow was built for 6.0, 7.0, 8.0, 8.9, 9.0"),
        ((5, 2), BUILT, False, "older TensorFlow"),
        ((12, 0), BUILT, False, "CUDA 12.5 does not know this card"),
        ((12, 0), BUILT._replace(cuda=(12, 8)), True, "starts slowly"),
        ((12, 0), cuda.Build((), (), ()), True, "does not say"),
    ],
)
def test_the_card_is_compared_with_the_build(compare, card, built, passed, words):
    result, _ = compare(card, built=built)
    assert result.passed == passed and words in result.detail


@pytest.mark.parametrize(
    ("card", "cudnn", "built", "passed", "words"),
    [
        ((8, 0), 91002, BUILT, True, "9.10 is loaded, and TensorFlow was built for 9.3"),
        ((8, 0), 8907, BUILT._replace(cudnn=(8, 9)), True, "8.9 is loaded"),
        ((8, 0), 90100, BUILT, False, "a later 9.x"),
        ((8, 0), None, BUILT, False, "no cuDNN 9 can be loaded"),
        ((6, 0), 91300, BUILT, False, "before 9.11"),
    ],
)
def test_cudnn_is_compared_with_the_build(compare, card, cudnn, built, passed, words):
    _, result = compare(card, cudnn, built)
    assert result.passed == passed and words in result.detail


def test_a_plug_ins_device_is_compared_with_nothing(compare):
    assert compare(None) == []


@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="This build states no CUDA.")
def test_the_installed_build_is_read():
    built = cuda.build()
    assert built.cuda >= (12, 3) and built.cudnn >= (8, 9) and (8, 0) in built.capabilities


def test_the_card_is_compared_before_xla_can_end_the_process(compare, monkeypatch):
    compare((12, 0))
    details = {"device_name": "new", "compute_capability": (12, 0)}
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: ["first", "second"])
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda gpu: details)
    monkeypatch.setattr(examination, "CHECKS", {"XLA": None})
    monkeypatch.setattr(examination, "_run", lambda *named: examination.Result(*named, True, ""))
    on_gpu = [each[:3] for each in examination.examine() if each.device != "CPU:0"]
    assert on_gpu == [
        ("GPU:0", "Compute capability", False),
        ("GPU:0", "cuDNN", True),
        ("GPU:0", "XLA", True),
    ]
