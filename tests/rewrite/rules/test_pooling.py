import numpy as np
import pytest
import tensorflow as tf
from support import assert_compiles_whole, normal, run_both, with_gradient


@pytest.mark.parametrize("window", [2, 5])
def test_ties_in_a_later_volume_are_routed_as_plain_routes_them(window):
    pool = with_gradient(lambda x: tf.nn.max_pool3d(tf.sin(x), window, 3, "SAME"))
    mild = normal(1, 6, 6, 6, 2)
    run_both(pool, mild, np.round(mild), np.zeros_like(mild))


@pytest.mark.core
@pytest.mark.parametrize("activation", [tf.nn.relu, tf.identity])
@pytest.mark.on_the_cpu
def test_masked_windows_are_pooled_as_in_plain(activation):
    masked = normal(2, 5, 5, 3)
    masked[:, :2] = -np.inf
    assert_compiles_whole(
        lambda x: tf.nn.max_pool2d(activation(x), 2, 2, "SAME"), normal(2, 5, 5, 3), masked
    )


@pytest.mark.core
@pytest.mark.parametrize("activation", [tf.nn.relu, tf.tanh, tf.nn.elu])
@pytest.mark.on_the_cpu
def test_a_later_window_of_nan_is_pooled_as_in_plain(activation):
    spoilt = normal(2, 4, 4, 3)
    spoilt[0, :2, :2] = np.nan

    def pool(x):
        return tf.clip_by_value(tf.nn.max_pool2d(activation(x), 2, 2, "VALID"), -9, 9)

    run_both(pool, normal(2, 4, 4, 3), spoilt)


@pytest.mark.core
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("activation", [tf.nn.relu, tf.identity])
def test_a_later_nan_is_skipped_as_in_plain_where_no_result_would_show_it(activation, dtype):
    mild = normal(4, 16, 16, 64, dtype=dtype)
    spoilt = mild.copy()
    spoilt[0, 0, 0] = np.nan
    run_both(lambda x: tf.nn.max_pool2d(activation(x), 2, 2, "VALID") > 0.5, mild, spoilt)
