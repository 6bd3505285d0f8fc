"""XLA puts no NaN or infinity into a variable or a result where plain would not."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, ids, normal, only_function, run_both, small_model, train_both

from keras_xla_guard import guard, report
from keras_xla_guard._rewrite import registry
from keras_xla_guard._schedule import scheduler

pytestmark = pytest.mark.core
MILD, HARD = np.float32([1, 2, 3, 4]), np.float32([1, 0, 3, 4])


@pytest.fixture
def nan_at_zero(miscompile):
    """XLA's Erf gives NaN for 0, and only for 0."""
    miscompile("Erf", lambda op, x: op.keep(x)[0] * (x / x))


@pytest.fixture
def without_rules(monkeypatch):
    registry._load_rules()
    return lambda *ops: [monkeypatch.setitem(registry._RULES, op, []) for op in ops]


@pytest.fixture
def held_back(monkeypatch):
    """The variant of each step that ran twice."""
    flags, hold_back = [], scheduler.hold_back

    def spy(state, variant, is_not_finite):
        flags.append(variant)
        return hold_back(state, variant, is_not_finite)

    monkeypatch.setattr(scheduler, "hold_back", spy)
    return flags


def through_python(x):
    return tf.reshape(tf.numpy_function(np.copy, [x], tf.float32), [4])


def in_a_loop(x, total):
    for _ in tf.range(2):
        total.assign_add(tf.math.erf(x))
    return x


STEPS = {
    "result": lambda x, total: tf.math.erf(x) * 2,
    "update": lambda x, total: total.assign_sub(0.1 * tf.math.erf(x) + 1) * 0,
    "scatter": lambda x, total: total.scatter_nd_add([[1]], tf.math.erf(x)[1:2]) * 0,
    "loop": in_a_loop,
    "branch": lambda x, total: tf.cond(x[0] > 0, lambda: total.assign(tf.math.erf(x)), lambda: x),
    "earlier region": lambda x, total: total.assign_add(tf.math.special.dawsn(tf.math.erf(x))),
    "op outside last": lambda x, total: tf.math.special.dawsn(tf.math.erf(x)),
    "write before an op outside": lambda x, total: tf.math.special.dawsn(
        total.assign_add(tf.math.erf(x))
    ),
    "gated": lambda x, total: total.assign_add(tf.math.erf(through_python(x))),
    "pinned": lambda x, total: total.assign_add(tf.math.erf(x) * tf.random.gamma([4], 2.0)),
}


def run_steps(step, batches, wrap):
    tf.random.set_seed(0)
    total = tf.Variable(tf.ones(4))
    wrapped = wrap(lambda x: step(x, total))
    return wrapped, [[wrapped(batch), total.numpy()] for batch in batches]


def run_guarded(step, batches, **options):
    guarded, outcome = run_steps(step, batches, guard(**{"mode": "xla", **options}))
    assert_close(outcome, run_steps(step, batches, tf.function)[1], rtol=1e-4)
    assert "guard-fault" not in ids(guarded), report(guarded)
    return guarded


@pytest.mark.parametrize("name", STEPS)
def test_one_bad_batch_runs_plain_and_names_the_op(name, nan_at_zero, caplog):
    guarded = run_guarded(STEPS[name], [MILD, MILD, HARD, MILD])
    (caught,) = [each for each in report(guarded).findings if each.id == "not-finite-caught"]
    assert caught.op == {"loop": "While", "branch": "If"}.get(name, "Erf")
    assert caplog.text.count("[not-finite-caught]") == 1 and "not-finite" not in ids(guarded)


@pytest.mark.parametrize("name", STEPS)
def test_a_recurrence_changes_the_plan(name, nan_at_zero, held_back):
    guarded = run_guarded(STEPS[name], [MILD, MILD] + [HARD] * 14)
    assert ids(guarded) & {"not-finite", "region-plain"} and len(held_back) <= 4


def test_it_holds_under_op_determinism(nan_at_zero, determinism):
    assert "not-finite-caught" in ids(run_guarded(STEPS["update"], [MILD, HARD], mode="auto"))


def test_verify_false_turns_it_off(nan_at_zero):
    _, outcome = run_steps(STEPS["result"], [MILD, HARD], guard(mode="xla", verify=False))
    assert np.isnan(outcome[1][0]).any()


@pytest.mark.parametrize("name", ["result", "update", "gated", "pinned"])
def test_where_plain_is_not_finite_steps_stop_running_twice(name, held_back, caplog):
    missing = np.float32([1, np.nan, 3, 4])
    run_guarded(STEPS[name], [MILD, MILD] + [missing] * 100)
    assert len(held_back) <= 8 and caplog.text.count("XLA is not the cause") == 1


def test_a_nan_of_xlas_own_is_still_caught_among_missing_values(nan_at_zero):
    missing = np.float32([np.nan, 2, 3, 4])
    run_guarded(STEPS["result"], [MILD, *[missing] * 9, missing * HARD, *[MILD] * 20, HARD])


@pytest.mark.parametrize("first", [MILD, -MILD])
def test_a_mask_of_minus_infinity_stays_in_xla_and_is_checked_for_nan(
    first, nan_at_zero, held_back
):
    def masked(x, total):
        return tf.where(x > -1.5, tf.math.erf(x), -np.inf)

    guarded = run_guarded(masked, [first, *[-MILD] * 20, -HARD])
    assert len(held_back) <= 3 and ids(guarded) == {"not-finite-caught"}


def test_a_metric_that_is_nan_keeps_training_in_xla(held_back):
    def loss(labels, predictions):
        return tf.square(tf.where(tf.math.is_nan(labels), 0.0, labels) - predictions)

    def build():
        model = small_model()
        model.compile("adam", loss, metrics=["mae"], jit_compile=False)
        return model

    x, y = normal(80, 4), normal(80, 1)
    y[2::2] = np.nan
    train_both(build, lambda model: model.fit(x, y, 2, verbose=0, shuffle=False))
    assert len(held_back) == 1


def test_loss_scaling_skips_plains_steps_and_raises_no_alarm(held_back):
    keras.mixed_precision.set_global_policy("mixed_float16")
    x, y = normal(24, 4), 3000 * normal(24, 1)
    model = train_both(
        lambda: small_model(optimizer="sgd"),
        lambda model: model.fit(x, y, 4, verbose=0, shuffle=False),
        rtol=5e-2,
        atol=5e-2,
    )
    assert model.optimizer.dynamic_scale < 2**15 and only_function(model).verified
    assert not ids(model) and not held_back


def skip_unless_finite(x, total):
    update = tf.math.erf(x)
    if tf.reduce_all(tf.math.is_finite(update)):
        total.assign_add(update + 1)
    return x


def halve_until_small(x, total):
    x = tf.math.erf(x * (1 + total * total))
    while not tf.reduce_all(tf.abs(x) < 1e-3):
        x /= 2
    return tf.reduce_sum(tf.cast(x < 1, tf.int32))


def whole_root(x, total):
    return tf.cast(tf.round(tf.sqrt(tf.math.erf(x * (1 + total * total))) * 4), tf.int32)


@pytest.mark.parametrize("step", [skip_unless_finite, halve_until_small, whole_root])
def test_a_nan_that_would_leave_no_trace_is_caught(step, nan_at_zero):
    converted = tf.autograph.to_graph(step)
    assert "not-finite-caught" in ids(run_guarded(converted, [MILD, MILD, HARD, MILD]))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_equal_products_cancel_exactly(dtype):
    def differences(a, b, squares):
        return a * a - b * b, squares - tf.square(a), a * a + b * b - 2 * a * b

    a, b = normal(999).astype(dtype), normal(999, seed=1).astype(dtype)
    guarded = guard(differences, mode="xla")
    guarded(a, b, b * b)
    assert not np.any(guarded(a, a.copy(), a * a)) and only_function(guarded).regions == 1


@pytest.mark.parametrize("name", ["adam", "adamw", "rmsprop", "adagrad", "sgd"])
@pytest.mark.on_the_cpu
def test_an_optimizer_is_checked_at_its_gradients(name, compiled_nodes):
    model = keras.Sequential([keras.Input((80,)), keras.layers.Dense(90, use_bias=False)])
    model.compile(name, "mse", jit_compile=False)
    guard(model, mode="xla", verbose=0).train_on_batch(normal(32, 80), normal(32, 90))
    checked = [n.inputs[0] for n in compiled_nodes if n.rule == "check_finite" and n.op == "Mul"]
    edges = {
        tuple(value.shape): value.node.inputs[0].node.op for value in checked if value.shape.rank
    }
    assert (80, 90) not in edges and edges[1, 90] == edges[80, 1] == "MatMul"


def test_a_root_of_a_difference_in_an_update_is_checked(miscompile):
    miscompile("Sub", lambda op, x, y: op.keep(x, y)[0] - 1e-12)
    run_guarded(lambda x, total: total.assign(tf.sqrt(x - 0.0)) * 0, [MILD, HARD])


def test_alone_it_keeps_a_guarded_square_root_equal_to_plain(without_rules):
    without_rules("Sqrt", "SqrtGrad")

    def distance(pair):
        squared = tf.reduce_sum(tf.square(pair[:, 0] - pair[:, 1]), 1, keepdims=True)
        return tf.where(squared > 0, tf.sqrt(squared), 0.0)

    def build():
        stack = [keras.layers.Dense(8, "tanh"), keras.layers.Lambda(distance, (1,))]
        model = keras.Sequential([keras.Input((2, 6)), *stack])
        model.compile("adam", "mse", jit_compile=False)
        return model

    x, y = normal(32, 2, 6), np.zeros((32, 1), "float32")
    x[20, 1] = x[20, 0]
    model = train_both(build, lambda model: model.fit(x, y, 8, epochs=3, verbose=0, shuffle=False))
    assert {each.op for each in report(model).findings if "finite" in each.id} == {"SqrtGrad"}


def test_alone_it_keeps_a_fully_masked_softmax_equal_to_plain(without_rules):
    without_rules("Softmax")
    scores = np.random.default_rng(0).uniform(0.1, 0.9, (8, 64)).astype("float32")
    guarded = run_both(
        lambda x, keep: tf.nn.softmax((x + (1 - keep) * -1e9) / 0.07),
        (scores, np.ones_like(scores)),
        *[(scores, np.zeros_like(scores))] * 2,
        rtol=1e-4,
    )
    assert only_function(guarded).verified


@pytest.mark.on_the_cpu
def test_batches_that_plain_refuses_take_no_other_step_out_of_xla(held_back):
    guarded = guard(lambda ids: tf.gather(MILD, ids) * 2, mode="xla")
    for _ in range(8):
        assert_close(guarded(tf.constant([1])), MILD[1:2] * 2)
        with pytest.raises(tf.errors.InvalidArgumentError):
            guarded(tf.constant([7]))
    assert len(held_back) == 8  # Each was tried in XLA, so there was no pause.


@pytest.mark.parametrize("rank", [2, 3])
def test_a_nan_in_one_factor_shows_on_the_edges_of_a_kernels_gradient(rank, nan_at_zero, held_back):
    def run(wrap):
        kernel = tf.Variable(normal(24, 24))

        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.math.erf(x) @ kernel)
            kernel.assign_sub(tape.gradient(loss, kernel))

        wrapped, x = wrap(step), normal(2, 8, 24)[0 if rank == 2 else ...]
        wrapped(tf.constant(x))
        x[..., 5, 7] = 0
        wrapped(tf.constant(x))
        return kernel.numpy()

    assert_close(run(guard(mode="xla", verbose=0)), run(tf.function), atol=1e-4)
    assert len(held_back) == 1
