import numpy as np
import pytest
import tensorflow as tf
from support import assert_compiles_whole, normal, with_gradient


def convolutions_in(nodes):
    return {node.op for node in nodes if "Conv" in node.op}


def depthwise(stride, padding):
    strides = [1, stride, stride, 1]
    return with_gradient(lambda x, w: tf.nn.depthwise_conv2d(x, w, strides, padding))


@pytest.mark.parametrize(
    "size, stride, padding",
    [
        pytest.param((3, 3), 2, "SAME", marks=pytest.mark.core),
        ((3, 3), 1, "SAME"),
        ((2, 3), 3, "VALID"),
        ((1, 1), 2, "SAME"),
        ((2, 2), 2, [[0, 0], [3, 0], [1, 4], [0, 0]]),
    ],
)
@pytest.mark.on_the_cpu
def test_a_depthwise_convolution_is_a_sum_of_shifts(size, stride, padding, compiled_nodes):
    x, w = normal(2, 7, 8, 3), normal(*size, 3, 1)
    assert_compiles_whole(depthwise(stride, padding), (x, w), atol=1e-4)
    assert not convolutions_in(compiled_nodes)


def test_image_sizes_may_be_unknown(compiled_nodes):
    signature = [tf.TensorSpec([None, None, None, 2]), tf.TensorSpec([3, 3, 2, 1])]
    calls = [(normal(*shape, 2), normal(3, 3, 2, 1)) for shape in ((1, 2, 5), (3, 6, 4))]
    assert_compiles_whole(depthwise(2, "SAME"), *calls, signature=signature, atol=1e-4)
    assert not convolutions_in(compiled_nodes)


@pytest.mark.parametrize("shape", [(3, 3, 2, 2), (7, 7, 2, 1)])
def test_other_depthwise_filters_are_left_to_xla(shape, compiled_nodes):
    assert_compiles_whole(depthwise(1, "SAME"), (normal(1, 7, 7, 2), normal(*shape)), atol=1e-4)
    assert "DepthwiseConv2dNative" in convolutions_in(compiled_nodes)


@pytest.mark.core
@pytest.mark.parametrize("strides, left", [(1, set()), ((2, 3), {"Conv2D", "Conv2DBackpropInput"})])
@pytest.mark.on_the_cpu
def test_a_pointwise_convolution_is_a_matrix_product(strides, left, compiled_nodes):
    convolve = with_gradient(lambda x, w: tf.nn.conv2d(x, w, strides, "SAME"))
    assert_compiles_whole(convolve, (normal(2, 5, 8, 3), normal(1, 1, 3, 4)), atol=1e-4)
    assert convolutions_in(compiled_nodes) == left


@pytest.mark.core
@pytest.mark.parametrize("window, padding", [(2, "VALID"), (3, "SAME")])
def test_a_small_pooling_gradient_goes_to_the_first_of_equals(window, padding, compiled_nodes):
    pool = with_gradient(lambda x: tf.nn.max_pool2d(x, window, 2, padding))
    assert_compiles_whole(pool, np.round(normal(2, 7, 6, 3)) - 5)
    assert "MaxPoolGrad" not in {node.op for node in compiled_nodes}


def test_the_pooling_gradient_does_not_rely_on_the_forward_result():
    def gradient(x, grad):
        window = {"ksize": [1, 2, 2, 1], "strides": [1, 2, 2, 1], "padding": "VALID"}
        rounded_otherwise = tf.raw_ops.MaxPool(input=x, **window) * (1 + 1e-6)
        return tf.raw_ops.MaxPoolGrad(
            orig_input=x, orig_output=rounded_otherwise, grad=grad, **window
        )

    assert_compiles_whole(gradient, (normal(1, 4, 4, 2), normal(1, 2, 2, 2)))
