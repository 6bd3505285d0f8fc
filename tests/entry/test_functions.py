"""`guard` in place of `tf.function`, and `outside_compilation`."""

import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, ids, normal, only_function, run_both, with_gradient

from keras_xla_guard import StrictModeError, XlaGuard, guard, outside_compilation, report, unguard

pytestmark = pytest.mark.core
X = tf.constant(normal(3, 4))


def through_python(x):
    return tf.ensure_shape(tf.py_function(tf.tanh, [tf.sin(x)], x.dtype), x.shape) * 2


def test_decorator_forms_methods_and_signatures():
    class Scaler(tf.Module):
        def __init__(self, factor):
            self.factor = tf.Variable(factor)

        @guard(mode="xla", input_signature=[tf.TensorSpec([None, 4])])
        def scale(self, x):
            return {"scaled": x * self.factor, "nothing": None}

    first, second = Scaler(2.0), Scaler(3.0)
    assert_close([first.scale(X)["scaled"], second.scale(X[:1])["scaled"]], [X * 2, X[:1] * 3])
    assert only_function(first.scale).regions == 1
    assert guard(tf.sin)(X).shape == X.shape


def test_variables_made_in_the_first_call_and_autograph():
    made = []

    @guard(mode="xla")
    def count(x):
        if not made:
            made.append(tf.Variable(0.0))
        if tf.reduce_sum(x) > 0:
            made[0].assign_add(1.0)
        return made[0] * 2

    assert [float(count(x)) for x in (X**2, -(X**2), X**2)] == [2, 2, 4]
    assert only_function(count).ops_outside == 0


def test_a_compiled_function_is_taken_over_and_guarded_only_once():
    guarded = guard(tf.function(through_python, jit_compile=True), mode="strict")
    assert guard(guarded, mode="xla") is guarded
    assert_close(guarded(X), through_python(X))
    assert_close(unguard(guarded)(X), through_python(X))
    assert report(guarded).functions == ()


def test_an_inner_jit_compile_is_guarded_too():
    inner = tf.function(through_python, jit_compile=True)
    guarded = guard(lambda x: inner(x) + 1, mode="xla")
    assert_close(guarded(X), through_python(X) + 1)
    assert ids(guarded) == {"python-callback"}


def test_under_a_tape_the_backward_pass_is_guarded():
    guarded = guard(through_python, mode="xla")
    for _ in range(2):
        assert_close(with_gradient(guarded)(X), with_gradient(through_python)(X))
    described = {function.name: function.regions for function in report(guarded).functions}
    assert described["through_python (forward)"] and described["through_python (backward)"]


def test_second_derivatives_under_tapes():
    def second(function):
        with tf.GradientTape() as outer:
            outer.watch(X)
            _, (gradient,) = with_gradient(function)(X)
        return outer.gradient(gradient, X)

    def cube(x):
        return x[:, 1:3] ** 3

    assert_close(second(guard(cube, mode="xla")), second(cube), atol=1e-4)


def test_inside_a_tf_function_only_the_guarded_part_is_compiled():
    guarded = guard(lambda x: tf.exp(x) * 2, mode="xla")
    outer = tf.function(lambda x: tf.sin(guarded(tf.cos(x))))
    assert_close([outer(X), outer(X)], [tf.sin(tf.exp(tf.cos(X)) * 2)] * 2)
    (region,) = [stage for stage in only_function(guarded).stages if stage.in_xla]
    assert set(region.op_types) == {"Exp", "Mul"}


def in_a_block(x):
    with outside_compilation():
        y = tf.math.erf(x)
    return y * x


@outside_compilation()
def decorated(x):
    if tf.reduce_sum(x * x) > 0:
        x = tf.math.erf(x)
    return x


@pytest.mark.parametrize("function", [in_a_block, lambda x: decorated(x) * x])
def test_outside_compilation_holds_for_the_gradient(function):
    guarded = run_both(with_gradient(function), X, mode="strict")
    in_xla = {
        op for stage in only_function(guarded).stages if stage.in_xla for op in stage.op_types
    }
    assert in_xla and not in_xla & {"Erf", "Exp"}
    assert_close(function(X), tf.math.erf(X) * X)


def test_outside_compilation_leaves_summary_tags_alone(tmp_path):
    writer = tf.summary.create_file_writer(str(tmp_path))

    def step(x):
        with writer.as_default(), outside_compilation():
            tf.summary.scalar("loss", tf.reduce_sum(x), step=0)
        return x * 2

    run_both(step, X)
    writer.flush()
    events = tf.compat.v1.train.summary_iterator(str(next(tmp_path.iterdir())))
    assert [value.tag for event in events for value in event.summary.value] == ["loss"] * 4


def test_strict_raises_with_the_report_before_anything_is_applied():
    count = tf.Variable(0.0)
    guarded = guard(lambda x: through_python(x) + count.assign_add(1.0), mode="strict")
    for _ in range(2):
        with pytest.raises(StrictModeError, match="python-callback"):
            guarded(X)
    assert count.numpy() == 0


@pytest.mark.parametrize("entry", [XlaGuard, guard])
@pytest.mark.parametrize(
    "options, error, words",
    [
        ({"mode": "fast"}, ValueError, "'auto', 'xla', 'strict', 'off'"),
        ({"determinism": True}, ValueError, "'auto', 'relax', 'keep'"),
        ({"verbose": 3}, ValueError, "0, 1, 2"),
        ({"verify": "no"}, ValueError, "True, False"),
        ({"max_shapes": 0}, ValueError, "1 or more"),
        ({"outside": [np.sin]}, TypeError, "layers, layer names and op types"),
        ({"verbos": 1}, TypeError, "Did you mean 'verbose'"),
    ],
)
def test_a_wrong_option_is_refused_at_once(entry, options, error, words):
    with pytest.raises(error, match=words):
        entry(**options)


def test_a_bug_at_run_time_stays_the_users():
    def upsample(x, filters):
        return tf.nn.conv2d_transpose(x, filters, [1, 8, 8, 2], 2)

    signature = [tf.TensorSpec([None] * 4)] * 2
    arguments = tf.ones([1, 4, 4, 3]), tf.ones([2, 2, 3, 2])
    with pytest.raises(tf.errors.OpError) as plain:
        tf.function(upsample, input_signature=signature)(*arguments)
    guarded = guard(upsample, input_signature=signature, mode="xla")
    with pytest.raises(type(plain.value), match="XLA is not the cause.*test_functions.py") as ours:
        guarded(*arguments)
    assert "depth" in ours.value.message and "_Xla" not in ours.value.message
    assert guarded(arguments[0], tf.ones([2, 2, 2, 3])).shape == (1, 8, 8, 2)
    assert only_function(guarded).ops_outside == 0


def test_a_bug_in_tracing_stays_the_users():
    with pytest.raises(ValueError, match="(?s)Dimensions must be equal.*XLA is not the cause"):
        guard(lambda x: x @ x)(X)


def test_a_function_that_asked_for_xla_still_gives_its_compiler_ir():
    class Scaler:
        @guard
        @tf.function(jit_compile=True)
        def scale(self, x):
            return tf.tanh(x) * 2

    scaler = Scaler()
    for function in (scaler.scale, guard(tf.function(lambda x: tf.tanh(x), jit_compile=True))):
        assert "tanh" in function.experimental_get_compiler_ir(tf.ones(2))("hlo")


def test_a_plan_with_nothing_in_xla_is_not_called_a_choice():
    function = guard(tf.function(lambda text: tf.strings.upper(text), jit_compile=True))
    assert function(tf.constant("a")) == "A"
    assert "plan-chosen" not in ids(function) and not only_function(function).regions


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_function_that_has_run_keeps_its_traces(jit_compile):
    settings = {"gain": 2.0}

    @tf.function(jit_compile=jit_compile, input_signature=[tf.TensorSpec([3])])
    def scaled(x):
        return tf.tanh(x) * settings["gain"]

    expected = scaled(tf.ones(3))
    settings["gain"] = 5.0
    guarded = guard(scaled, mode="xla", verbose=0)
    assert_close([guarded(tf.ones(3)), guarded(x=tf.ones(3))], [expected] * 2)
    assert only_function(guarded).verified and guarded.__name__ == "scaled"
