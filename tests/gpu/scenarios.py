"""What `test_simulated_gpu.py` runs in a process of its own, on the last of the simulated GPUs.

Those have kernels only for ops that move data, so these steps do no arithmetic there.
"""

import contextlib
import functools
import json
import os
import tempfile
import traceback
from unittest import mock

import numpy as np
import simulated_gpu
import tensorflow as tf
from tensorflow import keras

from keras_xla_guard import guard, report
from keras_xla_guard._build import executable, region
from keras_xla_guard._cli.main import main
from keras_xla_guard._compat import attributes, tf_internals
from keras_xla_guard._diagnose.target import uses_tf32
from keras_xla_guard._graph.ir import Value, argument
from keras_xla_guard._partition import planner
from keras_xla_guard._rewrite import checks, finite, lower
from keras_xla_guard._schedule import routes, scheduler

GPU = f"GPU:{len(tf.config.list_logical_devices('GPU')) - 1}"
ROWS = np.arange(12, dtype="float32").reshape(4, 3)


def on_gpu(value):
    with tf.device(GPU):
        return tf.identity(value)


def xla(function, **options):
    return guard(function, mode="xla", verbose=0, **options)


@contextlib.contextmanager
def regions_on_plain_kernels(has_flag=False):
    """Any op then makes a region, whose call runs without XLA."""

    def lower(*arguments, lower=region.lower):
        lowered = lower(*arguments)
        object.__setattr__(lowered, "can_fail_in_a_step", has_flag)
        return lowered

    with (
        mock.patch.object(attributes, "MUST_COMPILE", "_ignored"),
        mock.patch.object(planner, "work_in", lambda *_: 100),
        mock.patch.object(region, "lower", lower),
        mock.patch.object(region, "key_for", lambda *_: None),  # Or a stored form would serve.
    ):
        yield


def assert_placed_as_plain(step, *inputs):
    with regions_on_plain_kernels():
        guarded = xla(step, verify=False)
        results, places = [], []
        for function in (tf.function(step), guarded):
            found = simulated_gpu.placements(lambda f=function: results.append(f(*inputs)))
            places.append({each for each in found if "Iterator" in each[0]})
    np.testing.assert_array_equal(*results)
    assert places[0] == places[1] and places[0], places
    assert report(guarded).functions[0].regions, report(guarded)


def iterator_of_a_dataset_made_in_the_step():
    def step(x):
        return tf.reshape(next(iter(tf.data.Dataset.from_tensor_slices(x).batch(2))), [-1])

    assert_placed_as_plain(step, tf.constant(ROWS))


def iterator_of_a_dataset_passed_in():
    dataset = tf.data.Dataset.from_tensor_slices(ROWS).batch(2)
    assert_placed_as_plain(lambda data: tf.reshape(next(iter(data)), [-1]), dataset)


def iterator_in_a_nested_function_and_a_branch():
    first = tf.function(lambda x: next(iter(tf.data.Dataset.from_tensor_slices(x).batch(2))))

    def step(x, choice):
        return tf.reshape(tf.cond(choice, lambda: first(x), lambda: first(x)), [-1])

    assert_placed_as_plain(step, tf.constant(ROWS), tf.constant(True))


def waits_of(layout, has_flag=False):
    with tf.device(GPU):
        weights = tf.Variable(on_gpu(ROWS))

    def step(x):
        with tf.device(GPU):
            weights.assign(tf.reshape(x, [4, 3]))
            return tf.reshape(x, [-1])

    x, signature = on_gpu(ROWS), [tf.TensorSpec([None, 3])]
    with (
        regions_on_plain_kernels(has_flag),
        mock.patch.object(executable, "layout_of", lambda *_: executable.Layout[layout]),
        tf.device(GPU),
    ):
        guarded = xla(step, verify=False, input_signature=signature)
        for _ in range(3):
            guarded(x)
        assert [s.compilations for s in report(guarded).functions[0].stages] == [1], report(guarded)
        return simulated_gpu.waits(lambda: guarded(x))


def step_without_a_flag_never_waits():
    assert simulated_gpu.waits(on_gpu(ROWS).numpy) > 0
    counts = [waits_of(layout) for layout in ("ATOMIC", "DIRECT", "GATED")]
    assert counts == [0, 0, 0], counts


def step_with_a_flag_waits_once():
    counts = [waits_of(layout, has_flag=True) for layout in ("ATOMIC", "DIRECT", "GATED")]
    # Reading a value in Python counts twice: once for the copy, and once for the idle stream.
    assert counts == [simulated_gpu.waits(on_gpu(ROWS).numpy), 1, 1], counts


class Mover(keras.Model):
    def __init__(self):
        super().__init__()
        with tf.device(GPU):
            self.latest, self.level = tf.Variable(on_gpu(np.zeros(16, "float32"))), on_gpu(0.0)

    def reset_metrics(self):
        pass

    def _get_metrics_result_or_logs(self, logs):
        return logs

    def call(self, x):
        return x

    def train_step(self, x):
        self.latest.assign(tf.reshape(x, [16]))
        return {"loss": tf.reshape(self.level, [])}


def unwatched_steps_wait_once_for_each_block():
    def handing_the_flag_on(graph, context):
        graph.args += [argument(checks.FLAG_DTYPE, ())]
        graph.results.append(Value(graph.args[-1]))

    passes = [handing_the_flag_on if p is checks.fold_checks else p for p in lower.PASSES]
    passes.remove(finite.check_finite)
    with tf.device("CPU:0"):
        model = Mover()
        model.compile(None, jit_compile=False)
    x = np.arange(256 * 16, dtype="float32").reshape(-1, 4)
    zeros = functools.cache(lambda size, dtype: on_gpu(np.zeros(size, dtype.as_numpy_dtype)))
    with (
        regions_on_plain_kernels(has_flag=True),
        mock.patch.object(lower, "PASSES", passes),
        # It is a CUDA kernel, and so neither waits nor runs here. All that it gets is zero.
        mock.patch.object(tf.raw_ops, "Pack", lambda values: zeros(len(values), values[0].dtype)),
        mock.patch.object(routes, "steps_to_spot_check", lambda *_: routes.FOR_GOOD),
        mock.patch.object(scheduler, "steps_to_spot_check", lambda *_: routes.FOR_GOOD),
        tf.device(GPU),
    ):
        fit = functools.partial(xla(model).fit, x, batch_size=4, shuffle=False, verbose=0)
        assert fit().history["loss"] == [0]
        count = simulated_gpu.waits(fit)
    np.testing.assert_array_equal(model.latest, x[-4:].ravel())
    print("waits:", count)
    assert count <= 32, (count, report(model))


def missing_compiler_is_no_ops_fault():
    attempts, make = [], tf_internals.xla_caller

    def counting(name, *arguments):
        call = make(name, *arguments)
        return lambda inputs: (attempts.append(name), call(inputs))[1]

    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.object(planner, "work_in", lambda *_: 100),
        mock.patch.object(tf_internals, "xla_caller", counting),
        tf.device(GPU),
    ):
        guarded = xla(lambda x: tf.reshape(x, [-1]), cache_dir=cache)
        for rows in (4, 4, 2, 3):
            np.testing.assert_array_equal(guarded(on_gpu(ROWS[:rows])), ROWS[:rows].ravel())
        assert not os.listdir(cache)
    assert [each.id for each in report(guarded).findings] == ["xla-unavailable"], report(guarded)
    assert 1 <= len(attempts) <= 3, attempts


def gpu_without_tf32_gets_no_looser_tolerance():
    assert not uses_tf32(f"/device:{GPU}")
    for capability, expected in [((7, 5), False), ((8, 0), True)]:
        details = {"compute_capability": capability}
        with mock.patch.object(tf.config.experimental, "get_device_details", return_value=details):
            assert uses_tf32(f"/device:{GPU}") is expected


def doctor_names_the_device_that_has_no_compiler():
    from keras_xla_guard._doctor.checks import CHECKS

    with (
        mock.patch.dict(CHECKS, {"XLA": CHECKS["XLA"]}, clear=True),
        tempfile.TemporaryFile("w+") as output,
        contextlib.redirect_stdout(output),
    ):
        status = main(["doctor", "--json"])
        output.seek(0)
        checks = json.load(output)["checks"]
    assert status == 1
    assert [(each["device"], each["passed"]) for each in checks] == [
        ("CPU:0", True),
        ("GPU:0", False),
    ], checks


def run(names):
    for name in names:
        try:
            globals()[name]()
            print(f"\n{name} passed", flush=True)
        except Exception:
            print(f"\n{name} failed\n{traceback.format_exc()}", flush=True)
    os._exit(0)
