"""A network that only predicts rules out NaN in its poolings from its images and weights."""

import numpy as np
import pytest
import tensorflow as tf
from support import assert_compiles_whole, normal, run_both, with_gradient

from keras_xla_guard._rewrite.pooling_bounds import bound_pooled_values
from keras_xla_guard._rewrite.rules.activations import clamp_all_but_nan
from keras_xla_guard._rewrite.rules.pooling import start_from_the_lowest_number

RULES = {clamp_all_but_nan.__name__, start_from_the_lowest_number.__name__}
ORDINARY = (normal(4, 16, 16, 1), normal(3, 3, 1, 16), normal(16), normal(1, 1, 16, 32) / 4)


def network(images, first, bias, second):
    """Clipped, so that no check of its result can see what a pooling made of NaN."""
    x = tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(images, first, 1, "SAME"), bias))
    x = tf.nn.max_pool2d(x, 2, 2, "VALID")
    x = tf.nn.max_pool2d(tf.tanh(tf.nn.conv2d(x, second, 1, "SAME") * 0.5), 2, 2, "VALID")
    return tf.clip_by_value(x, -9, 9)


def checks_in(nodes):
    return {node.rule for node in nodes} & {bound_pooled_values.__name__, *RULES}


@pytest.mark.core
@pytest.mark.on_the_cpu
def test_a_bound_takes_the_place_of_reading_the_pooled_values(compiled_nodes):
    assert_compiles_whole(network, ORDINARY, atol=1e-5)
    assert checks_in(compiled_nodes) == {bound_pooled_values.__name__}


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
@pytest.mark.parametrize("place", range(len(ORDINARY)))
def test_later_images_or_weights_that_lead_to_nan_are_pooled_as_in_plain(place, value):
    spoilt = [each.copy() for each in ORDINARY]
    spoilt[place].reshape(-1)[: spoilt[place].size // 2] = value
    run_both(network, ORDINARY, tuple(spoilt), atol=1e-5)


def test_finite_factors_whose_product_overflows_are_pooled_as_in_plain():
    images, first, bias, second = ORDINARY
    run_both(network, ORDINARY, (images * 1e20, first * 1e20, bias, second), atol=1e-5)


def test_a_step_with_a_gradient_reads_the_pooled_values(compiled_nodes):
    run_both(with_gradient(network), ORDINARY, rtol=1e-3, atol=1e-3)
    assert checks_in(compiled_nodes) == RULES


def test_weights_that_are_larger_than_the_pooled_values_are_not_read(compiled_nodes):
    images, *weights = ORDINARY
    run_both(network, (images[:1, :4, :4], normal(5, 5, 1, 16), *weights[1:]), atol=1e-5)
    assert checks_in(compiled_nodes) == RULES
