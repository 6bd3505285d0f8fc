import numpy as np
import pytest
import tensorflow as tf
from support import (
    RETREATS,
    assert_compiles_whole,
    assert_runs_outside,
    normal,
    run_both,
    with_gradient,
)

from keras_xla_guard import report

IDS = np.int32([1, 1, 1, 3, 4, 4])
INDICES = np.int64([4, 0, 4, 2, 1, 0])
SORTED = [getattr(tf.math, f"segment_{kind}") for kind in ("sum", "mean", "max", "min", "prod")]
SPARSE = [tf.sparse.segment_sum, tf.sparse.segment_mean, tf.sparse.segment_sqrt_n]


def assert_compiles_after_counting(function, *calls, **kwargs):
    """The number of segments comes from the ids, so that it is computed ahead of the region."""
    guarded = run_both(function, *calls, **kwargs)
    findings = report(guarded).findings
    assert "op-rewritten" in {f.id for f in findings}, report(guarded)
    assert not [f for f in findings if f.id in RETREATS or f.kind.outcome == "outside"]
    return guarded


def test_sorted_segments_with_gaps_and_gradients():
    def variants(x, ids):
        whole = tf.cast(x * 9, tf.int32)
        return tf.stack([each(x, ids) for each in SORTED]), [each(whole, ids) for each in SORTED]

    assert_compiles_after_counting(with_gradient(variants), (normal(6, 2), IDS))


def test_sparse_segments_with_gradients():
    def variants(x, indices, ids):
        reduced = [each(x, indices, ids, num_segments=n) for each in SPARSE for n in (None, 7)]
        return tf.concat(reduced, 0)

    signature = [
        tf.TensorSpec([None, 3]),
        tf.TensorSpec([None], tf.int64),
        tf.TensorSpec([None], tf.int32),
    ]
    call = normal(5, 3), INDICES, IDS
    assert_compiles_after_counting(with_gradient(variants), call, signature=signature)


def test_no_ids_at_all():
    def variants(x, ids):
        return SPARSE[1](x, ids, ids, num_segments=2), SORTED[2](x[:0], IDS[:0])

    assert_compiles_after_counting(variants, (normal(5, 3), IDS[:0]))


def test_nan_and_infinity_give_plains_result():
    odd = np.float32([1, np.nan, 2, 0, 1, 2]), np.float32([1, 2, 3, -np.inf, -np.inf, -np.inf])
    run_both(lambda x: tf.math.segment_max(x, IDS), normal(6), *odd)


def test_bad_ids_and_indices_raise():
    x = normal(5, 3)
    guarded = assert_compiles_whole(
        lambda *given: SPARSE[0](*given, num_segments=5), (x, INDICES, IDS)
    )
    for indices, ids, message in [
        (INDICES + 1, IDS, "out of range"),
        (INDICES, np.int32([1, 0, 1, 3, 4, 4]), "not increasing"),
    ]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            guarded(*map(tf.constant, (x, indices, ids)))


def test_too_many_gathered_rows_decline():
    def total(x, zeros):
        return tf.sparse.segment_sum(x, zeros, zeros)

    call = np.ones((1, 2**12), np.float32), np.zeros(2**15 + 1, np.int32)
    assert_runs_outside(total, call, op="SparseSegmentSum", because="too much memory")
