import numpy as np
import pytest
import tensorflow as tf
from support import assert_compiles_whole, assert_runs_outside, normal, with_gradient

GRIDS = [{}, {"align_corners": True}, {"half_pixel_centers": True}]


@pytest.mark.parametrize("op", ["ResizeNearestNeighbor", "ResizeBicubic"])
def test_every_grid_with_its_gradient(op):
    def variants(images):
        resize = getattr(tf.raw_ops, op)
        resized = [resize(images=images, size=[9, 23], **grid) for grid in GRIDS]
        resized.append(resize(images=images, size=[1, 5], align_corners=True))
        return tf.concat([tf.reshape(each, [-1]) for each in resized], 0)

    function = with_gradient(variants)
    assert_compiles_whole(function, normal(2, 6, 14, 2), finding="op-rewritten", atol=1e-5)


def test_unknown_sizes_and_integer_images():
    def shrink(images):
        size = tf.shape(images)[1:3] * 2 // 3
        return [tf.image.resize(images, size, method) for method in ("nearest", "bicubic")]

    images = np.random.default_rng(0).integers(0, 256, (1, 41, 15, 3), np.uint8)
    signature = [tf.TensorSpec([None] * 4, tf.uint8)]
    assert_compiles_whole(shrink, images, signature=signature, atol=1e-4)


def test_an_integer_gradient_declines():
    def gradient(grad):
        return tf.raw_ops.ResizeNearestNeighborGrad(grads=grad, size=[2, 2])

    grad = np.ones((1, 4, 4, 1), np.int32)
    assert_runs_outside(gradient, grad, op="ResizeNearestNeighborGrad", because="sums int32")
