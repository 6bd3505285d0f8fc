import numpy as np
import pytest
import tensorflow as tf
from support import normal, run_both, with_gradient


@pytest.mark.parametrize("window", [2, 5])
def test_ties_in_a_later_volume_are_routed_as_plain_routes_them(window):
    pool = with_gradient(lambda x: tf.nn.max_pool3d(tf.sin(x), window, 3, "SAME"))
    mild = normal(1, 6, 6, 6, 2)
    run_both(pool, mild, np.round(mild), np.zeros_like(mild))
