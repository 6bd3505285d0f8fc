"""Ordinary Python around a guarded model goes on working."""

import copy
import pickle

import pytest
from support import normal, run_python, small_model

from keras_xla_guard import XlaGuard, enable_cache, guard, report

pytestmark = pytest.mark.core

X, Y = normal(16, 4), normal(16, 1)


def test_a_generator_may_call_a_guarded_model():
    teacher, student = guard(small_model(), verbose=0), small_model()
    batches = ((X, teacher.predict(X, verbose=0)) for _ in range(3))
    student.fit(batches, shuffle=False, verbose=0)
    assert student.optimizer.iterations.numpy() >= 3


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))])
def test_a_copy_of_a_used_callback_guards_the_next_model(duplicate):
    callback, model = XlaGuard(mode="xla", verbose=0), small_model()
    small_model().fit(X, Y, verbose=0, callbacks=[callback])
    model.fit(X, Y, verbose=0, callbacks=[duplicate(callback)])
    assert report(model).functions[0].regions == 1


def test_a_remote_cache_folder_is_refused():
    with pytest.raises(ValueError, match="local folder"):
        enable_cache("gs://bucket/plans")


def test_an_unknown_value_of_the_switch_is_named(monkeypatch, caplog):
    monkeypatch.setenv("KERAS_XLA_GUARD", "nope")
    guard(small_model(), verbose=0).predict(X, verbose=0)
    assert "KERAS_XLA_GUARD='nope' is ignored" in caplog.text


def test_the_cache_leaves_unguarded_functions_alone(tmp_path):
    (tmp_path / "flags").write_text("--tf_xla_auto_jit=0")
    code = """
        import resource, sys, tensorflow as tf, keras_xla_guard
        keras_xla_guard.enable_cache(sys.argv[1])
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, -1))  # As if the disk were full.
        stock = tf.function(lambda x: tf.sin(x) @ x, jit_compile=True, autograph=False)
        for function in (stock, keras_xla_guard.guard(stock)):
            print("sum", round(float(tf.reduce_sum(function(tf.ones([3, 3]))))))
    """
    output = run_python(code, tmp_path / "cache", TF_XLA_FLAGS=str(tmp_path / "flags"))
    assert output.count("sum 23") == 2 and "cache-unusable" in output
