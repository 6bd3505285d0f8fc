"""TensorFlow's real placer, partitioner and copy paths, on the last of the GPUs."""

import json
import os

import pytest
import tensorflow as tf
from gpu import simulated_gpu
from support import assert_close, normal, only_function, run_python

from keras_xla_guard import guard, outside_compilation, report
from keras_xla_guard._diagnose.target import uses_tf32

pytestmark = pytest.mark.gpu

GPU = f"GPU:{len(tf.config.list_physical_devices('GPU')) - 1}"
ROWS = normal(4, 3)


def on_gpu(value):
    with tf.device(GPU):
        return tf.identity(value)


def xla(function, **options):
    return guard(function, mode="xla", verbose=0, **options)


def arithmetic(x):
    for _ in range(4):
        x = tf.tanh(x @ tf.transpose(x) @ x) + 1
    return x


def first_batch(x):
    return next(iter(tf.data.Dataset.from_tensor_slices(x).batch(2)))


def assert_placed_as_plain(step, *inputs):
    guarded = xla(step)
    results, places = [], []
    for function in (tf.function(step), guarded):
        found = simulated_gpu.placements(lambda f=function: results.append(f(*inputs)))
        places.append({each for each in found if "Iterator" in each[0]})
    assert_close(*results)
    assert places[0] == places[1] and places[0]
    assert only_function(guarded).regions, report(guarded)


def test_iterator_of_a_dataset_made_in_the_step():
    assert_placed_as_plain(lambda x: arithmetic(first_batch(x)), tf.constant(ROWS))


def test_iterator_of_a_dataset_passed_in():
    dataset = tf.data.Dataset.from_tensor_slices(ROWS).batch(2)
    assert_placed_as_plain(lambda data: arithmetic(next(iter(data))), dataset)


def test_iterator_in_a_nested_function_and_a_branch():
    first = tf.function(first_batch)

    def step(x, choice):
        return arithmetic(tf.cond(choice, lambda: first(x), lambda: first(x)))

    assert_placed_as_plain(step, tf.constant(ROWS), tf.constant(True))


def test_a_read_is_counted_and_arithmetic_is_not():
    x = on_gpu(ROWS)
    with tf.device(GPU):
        assert simulated_gpu.waits(lambda: x * x) == simulated_gpu.reads(lambda: x * x) == 0
        assert simulated_gpu.waits((x * x).numpy) > 0
        assert simulated_gpu.reads((x * x).numpy) == 1


def steady_step(between, has_flag):
    """A guarded step that updates a variable, and has `between` amid its arithmetic.

    The flag is that of the check for NaNs, which comes with `verify`.
    """
    with tf.device(GPU):
        weights = tf.Variable(ROWS)

    def step(x):
        weights.assign(arithmetic(between(arithmetic(x))))
        return x + weights

    x, guarded = on_gpu(ROWS), xla(step, verify=has_flag)

    def call():
        with tf.device(GPU):
            guarded(x)

    for _ in range(3):
        call()
    assert only_function(guarded).regions == 1 + (between is plain_sine), report(guarded)
    return call


def plain_sine(x):
    with outside_compilation():
        return tf.sin(x)


@pytest.mark.parametrize("between", [tf.identity, plain_sine])
def test_a_step_without_a_flag_never_waits(between):
    assert simulated_gpu.waits(steady_step(between, has_flag=False)) == 0


@pytest.mark.parametrize("between", [tf.identity, plain_sine])
def test_a_step_with_a_flag_reads_once(between):
    assert simulated_gpu.reads(steady_step(between, has_flag=True)) == 1


def test_a_missing_compiler_is_no_ops_fault(tmp_path):
    code = """
        import json, sys
        import numpy as np, tensorflow as tf
        from keras_xla_guard import guard, report
        from keras_xla_guard._cli.main import main
        from keras_xla_guard._doctor.checks import CHECKS

        def step(x):
            return tf.tanh(x @ tf.transpose(x)) + 1

        guarded = guard(step, mode="xla", verbose=0, cache_dir=sys.argv[1])
        for rows in (4, 4, 2, 3):
            np.testing.assert_allclose(guarded(tf.ones([rows, 3])), step(tf.ones([rows, 3])))
        assert [each.id for each in report(guarded).findings] == ["xla-unavailable"]
        for name in set(CHECKS) - {"XLA"}:
            del CHECKS[name]
        print("doctor:")
        sys.exit(2 * main(["doctor", "--json"]))
        """
    printed = run_python(code, tmp_path, status=2, SIMULATED_WITHOUT_XLA="1")
    assert not os.listdir(tmp_path)
    doctor, _ = json.JSONDecoder().raw_decode(printed.partition("doctor:\n")[2])
    found = [(each["device"], each["passed"]) for each in doctor["checks"]]
    assert found == [("CPU:0", True), ("GPU:0", False)]


def test_a_gpu_without_tf32_gets_no_looser_tolerance():
    assert not uses_tf32(f"/device:{GPU}")


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), False), ((8, 0), True)])
def test_tf32_starts_with_ampere(capability, expected, monkeypatch):
    # A pluggable device has no way to state a compute capability.
    details = {"compute_capability": capability}
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda _: details)
    assert uses_tf32(f"/device:{GPU}") is expected
