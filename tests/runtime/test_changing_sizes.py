"""Sizes that change from step to step: padded, compiled as they recur, or run plain."""

import numpy as np
import pytest
import tensorflow as tf
from support import RETREATS, assert_close, ids, normal, only_function, run_both, with_gradient

from keras_xla_guard import guard

KERNEL = normal(3, 3, seed=1)
VECTORS = [tf.TensorSpec([None])]
IDS = [np.int32(each) for each in ([0, 0, 1, 1, 2], [0, 1, 2, 3, 4], [1, 1, 1, 1, 1])]


def compilations(guarded):
    return [stage.compilations for stage in only_function(guarded).stages if stage.in_xla]


def unique(x, keys):
    values, places, counts = tf.unique_with_counts(keys[::-1])
    rows = tf.tanh(tf.gather(x, values) @ KERNEL) / tf.cast(counts, tf.float32)[:, None]
    return tf.gather(rows, places) + tf.reduce_mean(rows)


def experts(x, keys):
    places = tf.dynamic_partition(tf.range(5), keys % 2, 2)
    first, second = tf.dynamic_partition(x, keys % 2, 2)
    return tf.dynamic_stitch(places, [tf.tanh(first @ KERNEL), second**2])


def segments_of_unique(x, keys):
    values, places = tf.unique(keys)
    return tf.reduce_mean(tf.math.unsorted_segment_sum(x, places, tf.size(values)) ** 2)


def unsorted_segments(x, keys):
    return tf.reduce_mean(tf.math.unsorted_segment_sum(x, keys, tf.reduce_max(keys) + 1) ** 2)


def sorted_segments(x, keys):
    return tf.reduce_mean(tf.tanh(tf.math.segment_sum(x, keys) @ KERNEL))


def repeated(x, keys):
    return tf.reduce_mean(tf.tanh(tf.repeat(x, keys, axis=0) @ KERNEL))


@pytest.mark.core
@pytest.mark.parametrize(
    "function", [unique, experts, segments_of_unique, unsorted_segments, sorted_segments, repeated]
)
def test_padded_sizes_compile_once(function):
    guarded = run_both(with_gradient(function), *[(normal(5, 3), keys) for keys in IDS], atol=1e-5)
    assert "mask-padded" in ids(guarded) and not ids(guarded) & (RETREATS | {"dynamic-size"})
    assert set(compilations(guarded)) == {1}


def test_a_size_that_only_looks_dynamic_compiles_once():
    def top_two(x):
        chosen = tf.boolean_mask(x, x[:, 0] >= tf.sort(x[:, 0])[-2])
        return tf.tanh(tf.reshape(chosen, [2, 3]) @ KERNEL)

    guarded = run_both(top_two, normal(5, 3), normal(5, 3, seed=1))
    assert set(compilations(guarded)) == {1} and only_function(guarded).ops_outside < 5


def test_the_part_that_varies_is_split_from_the_rest():
    def function(x):
        pooled = tf.reduce_sum(tf.sin(tf.roll(tf.boolean_mask(x, x[:, 0] > 0), 1, 0)), 0)
        return tf.tanh(pooled[None] @ KERNEL)

    calls = [np.where(np.arange(5)[:, None] < n, 1, -1) * normal(5, 3) ** 2 for n in (1, 2, 3, 4)]
    guarded = run_both(function, *[call.astype("float32") for call in calls])
    (fixed,) = [stage for stage in only_function(guarded).stages if "MatMul" in stage.op_types]
    assert fixed.in_xla and fixed.compilations == 1 and "varying-size" in ids(guarded)


def test_a_step_that_cannot_change_plans_is_split_in_advance():
    def function(labels):
        drawn = tf.random.uniform_candidate_sampler(labels, 1, 3, True, 12, seed=1)[0]
        rows, columns, _ = tf.nn.compute_accidental_hits(labels, drawn, 1)
        hits = tf.reduce_sum(tf.cast(rows, tf.float32) * tf.cast(columns, tf.float32))
        return tf.tanh(tf.fill([1, 3], hits) @ KERNEL)

    guarded = run_both(function, *[np.int64([[n], [n + 1], [n]]) for n in range(6)])
    (fixed,) = [stage for stage in only_function(guarded).stages if "MatMul" in stage.op_types]
    assert fixed.in_xla and fixed.compilations == 1 and "varying-size" in ids(guarded)


def test_a_step_whose_work_all_varies_stays_one_region(without_buckets):
    def function(x):
        return tf.reduce_sum(tf.tanh(tf.tanh(x @ KERNEL) @ KERNEL), 0, keepdims=True) @ KERNEL

    calls = [normal(n, 3) for n in range(1, 5)]
    assert compilations(run_both(function, *calls, signature=[tf.TensorSpec([None, 3])])) == [4]


@pytest.mark.core
def test_max_shapes_bounds_shapes_constants_and_traces(without_buckets):
    lengths = [normal(n) for n in range(1, 6)]
    by_shape = run_both(tf.exp, *lengths, signature=VECTORS, max_shapes=3)
    assert compilations(by_shape) == [3] and ids(by_shape) == {"recompiled", "shape-limit"}
    sizes = [np.int32(n) for n in range(1, 6)]
    by_value = run_both(lambda n: tf.sin(tf.ones([n])), *sizes, max_shapes=2)
    assert compilations(by_value) == [2] and "shape-limit" in ids(by_value)
    assert "shape-limit" in ids(run_both(tf.exp, *lengths, max_shapes=2))


def test_past_the_first_few_only_shapes_that_recur_are_compiled(without_buckets):
    guarded = run_both(tf.exp, *[normal(n) for n in range(1, 9)], signature=VECTORS)
    for length in (20, 21, 22, 21):
        guarded(normal(length))
    assert compilations(guarded) == [9]


def test_a_shape_from_before_a_split_counts_as_recurring(without_buckets):
    def function(x):
        return tf.tanh(tf.reduce_sum(tf.sin(x), 0, keepdims=True) @ KERNEL) @ KERNEL

    guarded = guard(function, mode="xla", input_signature=[tf.TensorSpec([None, 3])])
    for rows in [*range(1, 11), 1, 11]:
        guarded(normal(rows, 3))
    assert compilations(guarded) == [9, 1]


def test_a_graph_past_the_size_limit_runs_plain(monkeypatch):
    monkeypatch.setattr("keras_xla_guard._runtime.trace.MOST_OPS", 3)
    assert ids(run_both(lambda x: tf.sin(tf.cos(x)) * x, normal(2))) == {"too-large"}


@pytest.mark.core
@pytest.mark.parametrize("outside", [(), "Conv2D", "Sin"])
def test_an_op_that_only_xla_has_works_on_every_rung(outside):
    grouped = tf.function(lambda x, k: tf.nn.conv2d(x, k, 1, "SAME"), jit_compile=True)
    function = with_gradient(lambda x, kernel: grouped(tf.sin(x), kernel))
    run_both(function, (normal(1, 3, 3, 4), normal(2, 2, 2, 4)), outside=outside, atol=1e-5)


def test_a_crop_of_random_size_leaves_the_rest_in_xla():
    def run(wrap):
        tf.random.set_seed(0)
        kernel = tf.Variable(normal(3, 3, 2, 2))

        def step(images):
            size = tf.random.uniform([], 2, 8, tf.int32)
            patch = tf.image.pad_to_bounding_box(images[::-1, :size, :size], 0, 0, 8, 8)
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.nn.conv2d(images + patch, kernel, 1, "SAME") ** 2)
            kernel.assign_sub(0.01 * tape.gradient(loss, kernel))
            return loss

        wrapped = wrap(step)
        return wrapped, [wrapped(normal(2, 8, 8, 2)) for _ in range(12)]

    step, results = run(guard(mode="xla", max_shapes=2))
    assert_close(results, run(tf.function)[1], rtol=1e-4)
    last = only_function(step).stages[-1]
    assert last.in_xla and last.compilations == 1 and "Conv2D" in last.op_types
