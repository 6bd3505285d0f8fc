import numpy as np
import pytest
import tensorflow as tf
from support import normal, run_both

REDUCTIONS = {
    "mean": lambda x: tf.reduce_mean(x, [1, 2]),
    "average pooling": lambda x: tf.nn.avg_pool2d(x, 2, 2, "VALID"),
    "max pooling": lambda x: tf.nn.max_pool2d(x + 1, 2, 2, "VALID"),
}


@pytest.mark.core
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_a_later_nan_passes_a_relu_that_is_fused_into_a_reduction(reduction):
    kernel, images = tf.constant(normal(3, 3, 3, 32)), normal(8, 32, 32, 3)
    spoilt = images.copy()
    spoilt[0] = np.nan

    def features(x):
        return REDUCTIONS[reduction](tf.nn.relu(tf.nn.conv2d(x, kernel, 1, "SAME")))

    run_both(features, images, spoilt, atol=1e-4)
