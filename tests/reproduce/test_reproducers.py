"""`save_reproducer`. Each script runs in a process that cannot import the package."""

import pickle

import numpy as np
import pytest
import tensorflow as tf
from support import normal, run_both, run_python

from keras_xla_guard import explain, guard, report

WITHOUT_THE_PACKAGE = """
import runpy, sys
sys.modules["keras_xla_guard"] = None
for script in sys.argv[1:]:
    print("script:")
    runpy.run_path(script, run_name="__main__")
"""


def run(scripts):
    """For each script, what it prints for plain and for XLA."""
    printed = run_python(WITHOUT_THE_PACKAGE, *scripts).split("script:\n")[1:]
    return [
        tuple(part.split("WARNING")[0].strip() for part in each.split("XLA", 1)) for each in printed
    ]


@pytest.mark.core
def test_each_kind_of_fault_gets_a_script_that_shows_it(miscompile, tmp_path):
    miscompile("Cos", lambda op, x: tf.sin(x))
    miscompile("Erf", lambda op, x: op.keep(x)[0] * (x / x))
    secret = np.full((50, 40), 0.123456, "float32")

    def step(x):
        return tf.math.erf(x) + tf.cos(x) + tf.math.special.dawsn(x)

    guarded = run_both(step, secret, secret * 0)
    scripts = report(guarded).save_reproducer(tmp_path / "new" / "folder")
    printed = dict(
        zip((each.stem.partition("_")[2] for each in scripts), run(scripts), strict=True)
    )
    assert set(printed) == {"Cos", "Erf", "Dawsn"}
    assert "raises InvalidArgumentError" in printed["Dawsn"][1]
    assert "nan" in printed["Erf"][1] and "nan" not in printed["Erf"][0]
    assert printed["Cos"][0].split()[1:] != printed["Cos"][1].split()[1:]
    for script in scripts:
        text = script.read_text()
        assert "made up" in text and "0.1234" not in text and len(text) < 2000


def test_it_says_when_only_the_users_values_show_the_fault(miscompile, tmp_path):
    miscompile("Cos", lambda op, x: op.keep(x)[0] + tf.cast(tf.equal(x, 123.25), x.dtype))
    x = normal(30, 20)
    x[17, 3] = 123.25
    (script,) = report(run_both(tf.cos, x)).save_reproducer(tmp_path)
    assert (
        "holds values from your data" in script.read_text() and "[[123.25]]" in script.read_text()
    )


def test_a_branch_that_xla_refuses(tmp_path):
    def choose(x):
        return tf.cond(x[0] > 0, lambda: tf.math.special.dawsn(x), lambda: x)

    def grow(x):
        return tf.while_loop(
            lambda x: tf.size(x) < 9,
            lambda x: [tf.concat([x, x], 0)],
            [x],
            [tf.TensorShape([None])],
        )

    scripts = explain(choose, normal(3)).save_reproducer(tmp_path / "a")
    scripts += report(run_both(grow, normal(3))).save_reproducer(tmp_path / "b")
    printed = run(scripts)
    assert len(printed) == 2
    assert all("raises" in in_xla and "raises" not in plain for plain, in_xla in printed), printed


def test_a_report_without_faults_writes_nothing_and_a_pickled_one_holds_no_data(tmp_path):
    guarded = guard(tf.sin, mode="xla", verbose=0)
    guarded(normal(3))
    assert report(guarded).save_reproducer(tmp_path) == []
    stored = pickle.loads(pickle.dumps(report(run_both(tf.math.special.dawsn, normal(3)))))
    assert stored.findings and stored.save_reproducer(tmp_path) == []


def test_a_branch_that_only_writes_a_variable(miscompile, tmp_path):
    miscompile("Cos", lambda op, x: tf.sin(x))
    total = tf.Variable(tf.zeros(3))

    def step(x):
        if x[0] > 0:
            total.assign(tf.cos(x))
        return total + 0

    guarded = guard(step, mode="xla")
    guarded(tf.ones(3))
    scripts = report(guarded).save_reproducer(tmp_path)
    assert {each.stem.partition("_")[2] for each in scripts} == {"If", "Cos"}
    assert not any("raises" in plain + xla for plain, xla in run(scripts))
