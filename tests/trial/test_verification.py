"""XLA's results are compared with plain's before any step relies on them."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import (
    RETREATS,
    assert_close,
    assert_compiles_whole,
    assert_runs_outside,
    ids,
    normal,
    only_function,
    run_both,
    with_gradient,
)

from keras_xla_guard import guard
from keras_xla_guard._trial import comparison
from keras_xla_guard._trial.reference import Reference


@pytest.mark.core
def test_a_wrong_gradient_is_traced_to_its_op(miscompile):
    miscompile("TanhGrad", lambda op, y, grad: op.keep(y, grad)[0] * 1.01)
    function = with_gradient(lambda x: tf.tanh(x @ normal(4, 4)) * 3)
    guarded = assert_runs_outside(function, normal(5, 4), op="TanhGrad", because="XLA gave")
    assert "where plain TensorFlow gives" in only_function(guarded).findings[0].detail
    assert only_function(guarded).ops_outside == 1


def test_a_wrong_op_in_a_loop_is_traced_into_the_loop(miscompile):
    miscompile("Cos", lambda op, x: tf.sin(x))

    def loop(x):
        for _ in tf.range(3):
            x = tf.cos(x * 2) + x
        return x

    assert_runs_outside(loop, normal(3), op="Cos")


def test_one_wrong_element_of_a_large_result_is_seen(miscompile):
    miscompile("Erf", lambda op, x: op.keep(x)[0] + tf.one_hot(54321, 100_000))
    assert_runs_outside(lambda x: tf.math.erf(x) * 2, normal(100_000), op="Erf")


@pytest.mark.core
def test_a_wrong_variable_update_is_never_applied(miscompile):
    miscompile("AssignAddVariableOp", lambda op, handle, step: op.keep(handle, step * 2))
    weight = tf.Variable([100.0, 200.0])
    update = guard(lambda x: weight.assign_add(tf.sin(x), read_value=False) and None, mode="xla")
    for _ in range(3):
        update(tf.constant([0.01, 0.02]))
    assert_close(weight, np.float32([100.03, 200.06]), rtol=1e-6)
    assert "wrong-result" in ids(update)


def test_verify_false_trusts_xla(miscompile):
    miscompile("Cos", lambda op, x: tf.sin(x))
    guarded = guard(tf.cos, mode="xla", verify=False)
    assert_close(guarded(tf.ones(2)), tf.sin(tf.ones(2)))
    assert not only_function(guarded).verified


@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "mixed_bfloat16"])
def test_a_correct_model_raises_no_false_alarm(policy):
    keras.mixed_precision.set_global_policy(policy)
    keras.utils.set_random_seed(0)
    # The gradient of a bias before batch normalization is nothing but rounding.
    block = [layers.Conv2D(8, 3), layers.BatchNormalization(), layers.ReLU()]
    resized = [layers.UpSampling2D(interpolation="bilinear"), layers.GlobalAveragePooling2D()]
    model = guard(keras.Sequential([*block, *resized, layers.Dense(10)]), mode="xla")
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, metrics=["accuracy"])
    model.fit(normal(32, 6, 6, 2), np.arange(32) % 10, batch_size=16, verbose=0)
    assert only_function(model).verified and only_function(model).ops_outside == 0
    assert not ids(model) & RETREATS


def test_too_little_memory_to_verify_is_a_finding(monkeypatch):
    def exhausted(reference, inputs):
        raise tf.errors.ResourceExhaustedError(None, None, "OOM")

    monkeypatch.setattr(Reference, "digests", exhausted)
    guarded = run_both(tf.exp, normal(3))
    assert ids(guarded) == {"not-verified"}
    assert only_function(guarded).regions == 1 and not only_function(guarded).verified


def overflow_of_a_product(x):
    half = tf.cast(x, tf.float16)[:, None]
    return tf.math.is_finite(tf.cast(tf.matmul(half, half, transpose_b=True), tf.float32))


@pytest.mark.core
@pytest.mark.parametrize(
    "function, unusual",
    [
        (lambda x: (tf.argmax(x), tf.argmin(x)), [1, np.nan, 3, -2]),
        (lambda x: tf.argmax(x), [np.nan, -np.inf, np.nan, -np.inf]),
        (lambda x: tf.cast(x, tf.uint8), [300, 255.5, 256, 1000]),
        (lambda x: [tf.cast(x, t) for t in ("int32", "int64", "uint8")], [np.nan, np.inf, 3e9, -7]),
        (with_gradient(lambda x: tf.reduce_max(x) + tf.reduce_min(x)), [1, np.nan, 3, 4]),
        (lambda x: tf.math.unsorted_segment_max(x, [0, 0, 1, 1], 2), [1, np.nan, 3, 4]),
        (lambda x: tf.raw_ops.Bucketize(input=x, boundaries=[0, 2]), [1, np.nan, 3, -4]),
        (lambda x: tf.math.in_top_k([0], x[None], 2), [1, -np.inf, -np.inf, 0]),
        (lambda x: tf.argsort(x, direction="DESCENDING", stable=True), [-0.0, 0.0, 1, -0.0]),
        (tf.sort, [1, np.nan, 2, 0]),
        (lambda x: tf.linalg.cholesky(tf.reshape(x, [2, 2]) + tf.eye(2) * 9), [-8, 1, 1, -8]),
        (lambda x: tf.bitwise.right_shift(64, tf.cast(x, tf.int32)), [-1, 40, 0, 1]),
        (with_gradient(tf.reduce_prod), [0, 2, 3, 4]),
        (overflow_of_a_product, [1, 2, 300, -400]),
    ],
)
@pytest.mark.on_the_cpu
def test_known_hazards_hold_on_a_later_batch(function, unusual):
    assert_compiles_whole(function, np.float32([1, 2, 3, 4]), np.float32(unusual))


@pytest.mark.core
def test_a_growing_tensor_array_does_not_abort():
    def collect(x):
        states = tf.TensorArray(tf.float32, size=0, dynamic_size=True)
        for index in tf.range(3):
            x = tf.tanh(x) * 2
            states = states.write(index, x)
            if x[0] > 1:
                break
        return states.stack()

    assert not ids(run_both(with_gradient(collect), normal(3), normal(3) + 2)) & RETREATS


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("old", [lambda x: None, np.array, tf.constant])
def test_a_large_tensor_is_folded_on_its_device_to_the_same_digest(dtype, old, monkeypatch):
    before = normal(300, 1001, dtype=dtype)
    after = tf.constant(before + (normal(300, 1001, seed=1) > 1).astype(dtype))
    with monkeypatch.context() as patched:
        patched.setattr(comparison, "_wide", None)
        folded = comparison.Digest.of(after, old(before))
    monkeypatch.setattr(comparison, "_FOLDED_ON_THE_DEVICE", 1 << 40)
    whole = comparison.Digest.of(after, old(before))
    assert_close([folded.numbers, folded.floor], [whole.numbers, whole.floor], atol=1e-5)


def test_a_large_tensors_nans_are_compared_by_place_and_hide_nothing():
    def digest(place, shift=0.0):
        after = normal(300, 1001) + np.float32(shift)
        after[place] = np.nan
        return comparison.Digest.of(tf.constant(after), normal(300, 1001, seed=1))

    assert digest(7).not_finite == {0} and digest(7).distance(digest(7)) == 0
    assert digest(7).distance(digest(299)) == np.inf
    assert 1 < digest(7).distance(digest(7, shift=0.1)) < np.inf
