import gzip
import html
import io
import json
import re
import sys
import time
import traceback
import tracemalloc

import pytest
import tensorflow as tf

from keras_xla_guard._cli import causes, log_files, scanning
from keras_xla_guard._cli.main import main
from keras_xla_guard._diagnose import errors
from keras_xla_guard._report.catalogue import KINDS

pytestmark = pytest.mark.core


@pytest.fixture
def why(tmp_path, capsys):
    def ask(log, status=0):
        (tmp_path / "log").write_bytes(log if isinstance(log, bytes) else log.encode())
        assert main(["why", str(tmp_path / "log")]) == status
        return " ".join("".join(capsys.readouterr()).split())

    return ask


def error_of(function, jit_compile=True):
    with pytest.raises(Exception) as caught:  # noqa: B017
        tf.function(function, jit_compile=jit_compile, autograph=False)(tf.ones((4, 2)))
    return "".join(traceback.format_exception(caught.value))


def calls_python(x):
    return tf.numpy_function(abs, [x], tf.float32, name="conv2d_12/block3_v2/PyFunc")


def draws_a_size(x):
    return tf.range(tf.random.uniform((), 1, 5, tf.int32))


def differentiates_a_loop(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        (y,) = tf.while_loop(lambda y: y[0, 0] < 9, lambda y: (y * x + 1,), (x,))
    return tape.gradient(y, x)


def masks_rows(x):
    return tf.concat([tf.boolean_mask(x, x[:, 0] > 0), x[:2]], axis=1)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (calls_python, ["PyFunc, at node conv2d_12/block3_v2/PyFunc", "[python-callback]"]),
        (draws_a_size, ["Range, at node range", "[data-dependent-constant]"]),
        (differentiates_a_loop, ["maximum_iterations", "[loop-bounded]"]),
        (masks_rows, ["concat", "[mask-padded]"]),
        (lambda x: tf.strings.as_string(x), ["AsString", "[string-op]"]),
        (lambda x: tf.math.segment_mean(x, [0, 0, 1, 1]), ["SegmentMean", "[op-rewritten]"]),
    ],
)
def test_real_errors(why, function, words):
    answer = why(error_of(function))
    assert answer.startswith("XLA is the cause.")
    assert [word for word in words if word not in answer] == []


def test_errors_that_are_not_xlas(why):
    bad_index = error_of(lambda x: tf.gather(x, tf.cast(x, tf.int32) + 7), jit_compile=False)
    assert why(bad_index).startswith("XLA is not the cause.")
    start_up = "I service.cc:168] XLA service initialized\nCompiled cluster using XLA!\n"
    assert why(start_up + "KeyError: 'label'").startswith("XLA is not the cause.")
    no_gpu_kernel = "NotFoundError: No registered 'Foo' OpKernel for 'GPU' devices"
    assert why(no_gpu_kernel).startswith("XLA is not the cause.")


@pytest.mark.parametrize(
    "log",
    [
        "Epoch 1/3\nKilled",
        "InternalError: something new [Op:__inference_step_12]",
        "UnknownError: new\n\t[[{{node StatefulPartitionedCall}}]]",
        "InvalidArgumentError: new\n\ttf2xla conversion failed while converting step",
    ],
)
def test_it_does_not_guess(why, log):
    assert "not known" in why(log, status=1)


OLD_KERNEL = """InvalidArgumentError: Function invoked by the following node is not compilable: \
{{node __inference_f_31}} = __inference_f_31[_XlaMustCompile=true](dummy_input).
Uncompilable nodes:
mask/Where: unsupported op: No registered 'Where' OpKernel for XLA_CPU_JIT devices compatible \
with node {{node mask/Where}}
\tStacktrace:
\t\tNode: __inference_f_31, function:  [Op:__inference_f_31]"""
OLD_CONSTANT = """InvalidArgumentError:  Input 1 to Tile operator must be a compile-time constant.
\t [[node model/Tile (defined at train.py:9) ]] [Op:__inference_train_function_70]"""


@pytest.mark.parametrize(
    ("log", "words"),
    [
        (OLD_KERNEL, "Where, at node mask/Where"),
        (OLD_CONSTANT, "Tile, at node model/Tile"),
        (
            "InternalError: libdevice not found at ./libdevice.10.bc",
            "The installation is the cause",
        ),
        ("UserWarning: Proceeding with `jit_compile=False`.", "Keras turned XLA off"),
    ],
)
def test_other_releases_and_machines(why, log, words):
    assert words in why(log)


def test_the_last_xla_error_wins_over_what_it_brings_after_it(why):
    log = f"{OLD_KERNEL}\n{OLD_CONSTANT}\nRuntimeError: the trial failed"
    assert why(log) == why(OLD_CONSTANT)


def wrapped(text, width):
    return re.sub(f"(.{{{width}}})", "\\1\n", text)


def numbered(text, form):
    return "\n".join(form.format(n, line) for n, line in enumerate(text.split("\n"), 97))


SAVED = {
    "cat -n": lambda text: numbered(text, "{:6}\t{}"),
    "wrapped, then numbered": lambda text: numbered(wrapped(text, 23), "{} {}"),
    "numbered, then wrapped": lambda text: wrapped(numbered(text, "{}: {}"), 41),
    "wrapped in a gutter": lambda text: numbered(wrapped(text, 31), "{:4} | {}"),
    "wrapped and quoted": lambda text: numbered(wrapped(text, 17), "> {1}"),
    "time stamps": lambda text: numbered(wrapped(text, 60), "2025-01-02T03:04:05.678Z {1}"),
    "curly quotes": lambda text: re.sub("'(\\w+)'", "\u2018\\1\u2019", text),
    "Windows-1252": lambda text: text.replace("'", "\u2019").encode("cp1252"),
    "HTML": lambda text: (
        re.sub(r"\b(node|No|Py)", r'<b class="x">\1</b>', html.escape(text))
        .replace("\n", "<br>")
        .replace("  ", "&nbsp; ")
    ),
    "colours": lambda text: re.sub(r"(\w+)", "\x1b[0;31m\\1\x1b[0m", text),
    "notebook": lambda text: json.dumps([re.sub(r"(\w+)", "\x1b[31m\\1\x1b[0m", text)]),
    "CRLF": lambda text: wrapped(text, 40).replace("\n", "\r\n"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-be"),
    "UTF-16 appended": lambda text: b"Epoch 1/2\n" + text.encode("utf-16"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "UTF-16 in a box": lambda text: numbered(wrapped(text, 31), "{:4} \u2502 {}").encode("utf-16"),
    "after a log rotation": lambda text: bytes(100) + text.encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.fixture(scope="module")
def real_log():
    return error_of(calls_python)


@pytest.mark.parametrize("way", SAVED)
def test_each_way_of_saving_gives_the_same_answer(why, real_log, way):
    for log in (real_log, OLD_KERNEL, OLD_CONSTANT):
        assert why(SAVED[way](log)) == why(log)


def test_a_line_may_break_anywhere(why, real_log):
    assert {why(wrapped(real_log, width)) for width in range(20, 130, 3)} == {why(real_log)}


def test_an_error_may_lie_across_pieces(why, monkeypatch):
    expected, bare = why(OLD_KERNEL), OLD_KERNEL.partition(": ")[2]
    monkeypatch.setattr(log_files, "PIECE", 1024)
    monkeypatch.setattr(scanning, "_LONGEST_MESSAGE", 512)
    for lines in range(100, 300, 7):
        assert why("loss: 0.1\n" * lines + bare + "\nloss: 0.1" * 300) == expected


def test_standard_input(why, capsys, monkeypatch):
    stdin = io.TextIOWrapper(io.BufferedReader(io.BytesIO(OLD_KERNEL.encode())))
    monkeypatch.setattr(sys, "stdin", stdin)
    assert main(["why"]) == 0
    assert "mask/Where" in capsys.readouterr().out


def test_memory_is_bounded_even_without_line_ends(why):
    log = b"loss: 0.25 " * 800_000
    log = log + OLD_KERNEL.encode() + log
    tracemalloc.start()
    try:
        answer = why(log)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert answer == why(OLD_KERNEL)
    assert peak < len(log) / 2


@pytest.mark.parametrize("start", ["<a", "{{node ", "[[a", "No registered ", "&#1", "f32[1", " "])
def test_unfinished_patterns_take_no_quadratic_time(why, start):
    began = time.process_time()
    why("KeyError: " + start * (300_000 // len(start)) + OLD_KERNEL)
    assert time.process_time() - began < 5


def test_bad_files(why, capsys):
    assert why(b"", status=2).endswith("is empty.")
    assert "is a picture" in why(b"\x89PNG\r\n", status=2)
    assert "damaged" in why(gzip.compress(OLD_KERNEL.encode())[:-20], status=2)
    assert main(["why", "no\nsuch.log"]) == 2
    line = "keras-xla-guard: cannot read no\\nsuch.log: No such file or directory.\n"
    assert capsys.readouterr() == ("", line)


def test_every_cause_has_an_answer_and_real_finding_ids():
    assert {*errors._CAUSES, *errors._CAUSES_UNDER_XLA} - set(causes.CAUSES) == {"no-kernel"}
    ids = {finding for cause in causes.CAUSES.values() for finding in cause.findings}
    assert ids | set(causes._BY_HAND) <= set(KINDS)


AT_LAUNCH = "W op_kernel.cc:1855] OP_REQUIRES failed at xla_ops.cc:590 : "


@pytest.mark.parametrize(
    ("log", "words"),
    [
        ("NotFoundError: ./bin/ptxas not found\n[[{{node cluster_0/xla_compile}}]]", "ptxas"),
        (f"{AT_LAUNCH}UNAVAILABLE: No PTX compilation provider is available.", "ptxas"),
        (f"{AT_LAUNCH}NOT_FOUND: could not find registered platform with id: 0x1", "metal"),
        (f"{AT_LAUNCH}UNIMPLEMENTED: Could not find compiler for platform METAL", "metal"),
        ("FailedPreconditionError: DNN library initialization failed.", "cuDNN"),
        ("UnknownError: JIT compilation failed. [Op:Pow]", "even without XLA"),
        (
            "error: libdevice not found at .\nUnknownError: JIT compilation failed.",
            "nvvm/libdevice",
        ),
    ],
)
def test_a_broken_installation_is_no_ops_fault(why, log, words):
    answer = why(log)
    assert answer.startswith("The installation is the cause") and words in answer
    assert " Op " not in answer


@pytest.mark.parametrize(
    ("log", "words"),
    [
        ("E slow_operation_alarm.cc:65] Constant folding an instruction is taking > 1s:", "slow"),
        ("F external/local_xla/xla/shape_util.cc:950] Check failed: shape.IsArray()", "own checks"),
        ("F0000 00:00:17.1 41 hlo_instruction.cc:2281] Check failed: a == b", "own checks"),
        (OLD_KERNEL.replace("Where", "CudnnRNNV3"), "use_cudnn=False"),
        (
            "Not found: ./bin/ptxas not found\nRelying on driver to compile.\nKeyError: 'x'",
            "XLA is not the cause",
        ),
    ],
)
def test_logs_from_gpus_and_aborts(why, log, words):
    assert words in why(log)


def test_a_failed_check_elsewhere_is_not_put_down_to_xla(why):
    assert "not known" in why("F tensor_shape.cc:45] Check failed: NDIMS == dims()", status=1)


def test_closed_standard_input(capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    assert main(["why"]) == 2
    assert capsys.readouterr().err.count("\n") == 1
