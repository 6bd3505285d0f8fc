"""A failure at any stage, in any region and at any step loses and repeats nothing."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, ids, normal, only_function, run_both

from keras_xla_guard import guard
from keras_xla_guard._build import executable
from keras_xla_guard._build.gates import Gates
from keras_xla_guard._build.region import Region
from keras_xla_guard._compat import function_hooks, tf_internals
from keras_xla_guard._runtime import reports, trace
from keras_xla_guard._trial import agreement

BATCHES = [tf.constant(normal(rows, 2, seed=seed)) for seed, rows in enumerate([3, 3, 3, 2, 3, 2])]
STAGES = {
    "scan": (trace, "scan"),
    "trace": (trace, "import_graph"),
    "build the last rung": (trace, "define"),
    "rewrite": (trace, "prepare"),
    "partition": (executable, "make_plan"),
    "build a region": (executable, "Region"),
    "build the step": (executable, "build_program"),
    "run plain": (Region, "run_plain"),
    "compile": (Region, "run_compiled"),
    "compare": (agreement, "disagreements"),
    "collect": (Gates, "take_kept"),
    "approve": (Gates, "approve"),
    "report": (reports, "describe"),
}


class Job:
    """Three regions, each with a variable and a random draw, with Python calls between them."""

    def __init__(self, wrap):
        tf.random.set_seed(0)
        self.totals, self.calls = [tf.Variable(0.0) for _ in range(3)], []
        self.step = wrap(self._step, input_signature=[tf.TensorSpec([None, 2])])

    def _python(self, x):
        self.calls.append(x.shape)
        return x

    def _step(self, x):
        for total in self.totals:
            x = tf.sin(x + total.assign_add(tf.reduce_mean(x))) + tf.random.uniform(tf.shape(x))
            if total is not self.totals[-1]:
                x = tf.reshape(tf.numpy_function(self._python, [x], tf.float32), [-1, 2])
        return x

    def outcome(self, results):
        return results, self.totals, self.calls


@pytest.fixture(scope="module")
def expected():
    job = Job(tf.function)
    return job.outcome([job.step(batch) for batch in BATCHES])


def guarded_job():
    return Job(lambda step, **tracing: guard(step, mode="xla", verbose=0, **tracing))


def sabotage(monkeypatch, stage, call_number, error):
    owner, name = STAGES[stage]
    real, calls, raised = getattr(owner, name), itertools.count(1), []

    def failing(*args, **kwargs):
        if next(calls) == call_number:
            raised.append(error)
            raise error
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, name, failing)
    return raised


@pytest.mark.parametrize("stage", STAGES)
def test_a_fault_in_the_guard_costs_only_speed(stage, expected, monkeypatch):
    sabotage(monkeypatch, stage, 1, RuntimeError("injected"))
    job = guarded_job()
    assert_close(job.outcome([job.step(batch) for batch in BATCHES]), expected)
    faults = [f for f in only_function(job.step).findings if f.kind.is_warning]
    assert len(faults) == 1 and "injected" in faults[0].detail


@pytest.mark.core
@pytest.mark.parametrize("compilation", range(1, 7))
def test_xla_fails_in_each_region_for_each_shape(compilation, expected, monkeypatch):
    error = tf.errors.InternalError(None, None, "injected")
    raised = sabotage(monkeypatch, "compile", compilation, error)
    job = guarded_job()
    assert_close(job.outcome([job.step(batch) for batch in BATCHES]), expected)
    assert raised and "compile-error" in ids(job.step) and only_function(job.step).regions >= 2


@pytest.mark.parametrize("stage", STAGES)
def test_ctrl_c_leaves_whole_steps_and_a_usable_function(stage, expected, monkeypatch, determinism):
    raised = sabotage(monkeypatch, stage, 1, KeyboardInterrupt())
    job, results = guarded_job(), []
    for index, batch in enumerate(BATCHES):
        try:
            results.append(job.step(batch))
        except KeyboardInterrupt:
            was_applied = len(job.calls) == 2 * (index + 1)
            results.append(expected[0][index] if was_applied else job.step(batch))
    assert_close(job.outcome(results), expected)
    assert raised and tf_internals.is_deterministic() and tf.executing_eagerly()
    assert only_function(job.step).regions == 3 and only_function(job.step).verified


def test_ctrl_c_while_determinism_is_relaxed_restores_it(monkeypatch, determinism):
    def interrupted(region, inputs):
        assert not tf_internals.is_deterministic()
        raise KeyboardInterrupt

    def pool_gradient(x):
        return tf.raw_ops.MaxPoolGrad(
            orig_input=x, orig_output=x, grad=x, ksize=[1] * 4, strides=[1] * 4, padding="VALID"
        )

    monkeypatch.setattr(Region, "xla_inputs", interrupted)
    with pytest.raises(KeyboardInterrupt):
        guard(pool_gradient, mode="xla", determinism="relax")(tf.ones([1, 2, 2, 1]))
    assert tf_internals.is_deterministic()


@pytest.mark.core
def test_an_empty_batch_runs_plain_and_the_rest_stay_in_xla():
    def penalty(rows):
        return tf.reduce_sum(tf.map_fn(lambda row: tf.reduce_max(row) * 2, rows))

    calls = normal(3, 2), normal(0, 2), normal(3, 2, seed=1)
    guarded = run_both(penalty, *calls, signature=[tf.TensorSpec([None, 2])])
    assert ids(guarded) == {"shape-plain"} and only_function(guarded).regions == 1


def test_a_branch_first_taken_at_step_1000_gets_its_own_trial():
    def run(wrap):
        count, calls = tf.Variable(0.0), []

        def rare(x):
            x = tf.numpy_function(lambda x: calls.append(1) or x, [tf.exp(x)], tf.float32)
            return tf.reshape(tf.sin(x) * 3, [2])

        step = wrap(lambda x: tf.cond(count.assign_add(1.0) >= 1000, lambda: rare(x), lambda: x))
        return step, ([step(BATCHES[0][0]) for _ in range(1002)][-4:], count, np.array(calls))

    step, outcome = run(lambda step: guard(step, mode="xla"))
    assert_close(outcome, run(tf.function)[1])
    assert all(stage.compilations for stage in only_function(step).stages if stage.in_xla)


@pytest.mark.parametrize("moved", ["a module", "a method"])
def test_a_tensorflow_whose_internals_have_moved_runs_plain(moved, expected, monkeypatch, caplog):
    if moved == "a module":
        monkeypatch.setattr(tf_internals, "MISSING", "No module named 'record'")
    else:
        monkeypatch.delattr(function_hooks.FunctionType, "_clone")
    job = guarded_job()
    assert_close(job.outcome([job.step(batch) for batch in BATCHES]), expected)
    assert caplog.text.count("has moved something") == 1
