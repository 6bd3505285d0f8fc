"""One guarded function: its variables, threads, memory, copies and messages."""

import copy
import dataclasses
import enum
import gc
import pickle
import threading
import weakref

import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, ids, normal, only_function, run_both

from keras_xla_guard import StrictModeError, guard, report
from keras_xla_guard._build import executable
from keras_xla_guard._entry import functions
from keras_xla_guard._report.findings import Finding

pytestmark = pytest.mark.core
xla = guard(mode="xla", verbose=0)
X = tf.constant(normal(3))


@pytest.mark.parametrize("is_captured", [True, False])
def test_one_variable_passed_twice(is_captured):
    def run(wrap):
        own, other = tf.Variable([1.0, 1.0]), tf.Variable([2.0, 5.0])

        def pull(first, second=own):
            return tf.reduce_sum(first.assign_add(tf.sin(first - second)))

        step = wrap(pull)
        calls = [(other,), (own,), (other,)] if is_captured else [(own, other), (own, own)] * 2
        return step, [[step(*call) for call in calls], own, other]

    step, outcome = run(xla)
    assert_close(outcome, run(tf.function)[1])
    assert "guard-fault" not in ids(step) and only_function(step).regions == 1


def test_two_handles_of_one_variable():
    own = tf.Variable(2.0)
    twin = tf.identity(own.handle)
    read = tf.raw_ops.ReadVariableOp
    guarded = run_both(lambda x: x * own * read(resource=twin, dtype=tf.float32), normal(3))
    assert ids(guarded) == {"variable-passed-twice"}


def double(x):
    return x * 2


@pytest.mark.parametrize("is_called_first", [False, True])
@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda f: pickle.loads(pickle.dumps(f))]
)
def test_a_copy_is_guarded_on_its_own(clone, is_called_first):
    original = xla(double)
    if is_called_first:
        original(X)
    twin = clone(original)
    assert_close(twin(X[:2]), X[:2] * 2)
    assert only_function(twin).regions == 1 and len(report(original).functions) == is_called_first


def test_strict_mode_with_two_threads_on_two_traces():
    step, barrier, raised = (
        guard(lambda x: tf.sin(x) * 2, mode="strict", verbose=0),
        threading.Barrier(2),
        [],
    )

    def work(first):
        barrier.wait()
        try:
            for size in range(first, first + 4):
                step(tf.ones(size))
        except StrictModeError as error:
            raised.append(error)

    threads = [threading.Thread(target=work, args=(first,), daemon=True) for first in (1, 10)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(120)
    assert not raised and not any(thread.is_alive() for thread in threads)


@pytest.mark.on_the_cpu
def test_no_batch_and_no_superseded_region_is_kept(monkeypatch, without_buckets):
    regions, make = [], executable.Region

    def watched(*arguments):
        regions.append(weakref.ref(region := make(*arguments)))
        return region

    monkeypatch.setattr(executable, "Region", watched)
    step = guard(
        lambda x: tf.tanh(tf.reduce_sum(tf.sin(x), 0, keepdims=True) @ normal(3, 3)),
        mode="xla",
        input_signature=[tf.TensorSpec([None, 3])],
    )
    for rows in range(1, 5):
        batch = tf.constant(normal(rows, 3))
        step(batch)
        batch = weakref.ref(batch)
        gc.collect()
        assert batch() is None
    assert "varying-size" in ids(step) and [each() is None for each in regions] == [
        True,
        False,
        False,
    ]


def test_no_object_of_the_core_holds_its_owner():
    step = xla(lambda x: tf.reshape(tf.numpy_function(np.abs, [tf.sin(x)], tf.float32), [3]) * 2)
    for _ in range(3):
        step(X)
    owners = []

    def visit(holder):
        assert not any(holder is owner for owner in owners), [type(each) for each in owners]
        is_ours = type(holder).__module__.startswith(
            ("keras_xla_guard._runtime", "keras_xla_guard._executors", "keras_xla_guard._schedule")
        )
        is_link = isinstance(holder, dict | list | tuple | set) or type(holder).__name__ in (
            *("cell", "method", "partial"),
        )
        if hasattr(holder, "__closure__") and not is_link:
            parts = holder.__closure__ or ()
        else:
            parts = gc.get_referents(holder) if is_ours or is_link else ()
        owners.append(holder)
        for part in parts:
            if not isinstance(part, type | enum.Enum):
                visit(part)
        owners.pop()

    visit(functions.guard_of(step))


def test_a_second_cause_under_one_id_is_logged_too(caplog):
    guarded = functions.guard_of(xla(double))
    for detail in ("The first cause.", "The second cause.", "The first cause."):
        guarded.note(Finding("region-plain", detail=detail))
    assert (caplog.text.count("The first cause."), caplog.text.count("The second cause.")) == (1, 1)


@pytest.mark.parametrize("name", ["predict", "model", "train"])
def test_a_function_is_no_keras_step_whatever_its_name(name, caplog):
    def function(x):
        return x * 2

    function.__name__ = name
    guarded = guard(function, mode="xla")
    guarded(X)
    assert f"`{name}` runs" in caplog.text and f"`{name}` runs" in str(report(guarded))


def test_the_last_rung_is_the_users_own_function():
    guarded = guard(lambda x, rows: tf.gather(x, rows), verbose=0)
    with pytest.raises(tf.errors.InvalidArgumentError, match="XLA is not the cause") as raised:
        guarded(X, tf.constant([7]))
    assert (
        "__inference_" in raised.value.message
        and "xla_guard_" not in raised.value.message.replace("keras_xla_guard", "")
    )


def test_an_error_of_the_guards_own_is_not_blamed_on_plain(monkeypatch):
    build = executable.build_program

    def broken(*arguments):
        def call(inputs):
            raise tf.errors.InternalError(None, None, "injected")

        return dataclasses.replace(build(*arguments), call=call)

    monkeypatch.setattr(executable, "build_program", broken)
    guarded = run_both(tf.sin, normal(3), verify=False)
    assert ids(guarded) == {"guard-fault"} and "not the cause" not in str(report(guarded))


def test_what_runs_only_under_xla_runs_guarded():
    @tf.function(jit_compile=True)
    def pool(x):
        return tf.nn.max_pool(x, [1, 2, 2, 2], [1, 2, 2, 2], "VALID")

    x = tf.constant(normal(1, 4, 4, 4))
    guarded = guard(pool, mode="xla", verbose=0)
    assert_close(guarded(x), pool(x))
    assert ids(guarded) == {"not-verified"}
