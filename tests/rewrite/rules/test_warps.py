import keras
import numpy as np
import tensorflow as tf
from support import assert_compiles_whole, assert_runs_outside, normal, run_both, with_gradient

from keras_xla_guard import report

TRANSFORMS = np.float32(
    [
        [0.8, -0.6, 2.3, 0.6, 0.8, -1.7, 0, 0],
        [1, 0, -2.5, 0, 1, 1.5, 0, 0],  # Halfway between pixels.
        [0.1, 0.3, 0.2, 0.7, 0.1, -0.3, 0, 0],  # Halfway, give or take a rounding.
        [9.1, 0, -40, 0, -7.3, 20, 0, 0],  # Several periods away.
        [1, 0.2, 0, 0.1, 1, 0, -0.25, 0],  # A column at infinity.
    ]
)


def warp(images, transforms, method="BILINEAR", mode="CONSTANT", size=(8, 9)):
    return tf.raw_ops.ImageProjectiveTransformV3(
        images=images,
        transforms=transforms,
        output_shape=size,
        fill_value=3.5,
        interpolation=method,
        fill_mode=mode,
    )


def test_every_interpolation_and_fill():
    def variants(images, transforms):
        modes = ("CONSTANT", "REFLECT", "WRAP", "NEAREST")
        pixels = tf.cast(tf.abs(images) * 50, tf.uint8)
        return [
            *(warp(images, transforms, "NEAREST", mode) for mode in modes),
            *(warp(images, transforms, "BILINEAR", mode) for mode in modes),
            warp(images[:, :1], transforms[:1], "NEAREST", "WRAP"),
            tf.raw_ops.ImageProjectiveTransformV2(
                images=pixels, transforms=transforms, output_shape=[6, 7], interpolation="BILINEAR"
            ),
        ]

    assert_compiles_whole(variants, (normal(5, 6, 7, 2), TRANSFORMS), finding="op-rewritten")


def test_keras_layers_with_unknown_sizes():
    layers = keras.layers.RandomRotation(0.3), keras.layers.RandomZoom(0.3)

    def augment(images):
        for layer in layers:
            layer.generator.state.assign([1, 0])
            images = layer(images, training=True)
        return images

    signature = [tf.TensorSpec([None, None, None, 3])]
    assert_compiles_whole(augment, normal(2, 8, 6, 3), signature=signature, atol=1e-4)


def test_the_gradient_leaves_only_its_inverse_outside():
    function = with_gradient(lambda images: warp(images, TRANSFORMS[:2]))
    guarded = run_both(function, normal(2, 6, 7, 1), atol=1e-5)
    outside = {f.op for f in report(guarded).findings if f.kind.outcome == "outside"}
    assert outside == {"MatrixInverse"}


def test_a_transform_out_of_range_gives_plains_result():
    def reflect(images, transforms):
        return warp(images, transforms, "NEAREST", "REFLECT")

    images = normal(1, 6, 7, 1)
    run_both(reflect, (images, TRANSFORMS[:1]), (images, TRANSFORMS[3:4] * np.float32(1e9)))


def test_an_unknown_interpolation_declines():
    def cubic(images):
        return warp(images, TRANSFORMS[:1], "CUBIC")

    # With no image to warp, the plain kernel never uses the interpolation that it failed to read.
    op = "ImageProjectiveTransformV3"
    assert_runs_outside(cubic, normal(0, 6, 7, 1), op=op, because="interpolates by CUBIC")
