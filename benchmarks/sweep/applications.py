"""One step of the smallest member of each `keras.applications` family."""

from __future__ import annotations

import keras
import numpy as np

from benchmarks.sweep.recipe import Job, NoRecipe

# By the module that defines the family: its smallest member, and the smallest image it takes.
_SMALLEST = {
    "convnext": ("ConvNeXtTiny", 32),
    "densenet": ("DenseNet121", 32),
    "efficientnet": ("EfficientNetB0", 32),
    "efficientnet_v2": ("EfficientNetV2B0", 32),
    "inception_resnet_v2": ("InceptionResNetV2", 75),
    "inception_v3": ("InceptionV3", 75),
    "mobilenet": ("MobileNet", 32),
    "mobilenet_v2": ("MobileNetV2", 32),
    "mobilenet_v3": ("MobileNetV3Small", 32),
    "nasnet": ("NASNetMobile", 32),
    "resnet": ("ResNet50", 32),
    "resnet_v2": ("ResNet50V2", 32),
    "vgg16": ("VGG16", 32),
    "vgg19": ("VGG19", 32),
    "xception": ("Xception", 71),
}


def families() -> list[str]:
    members = [each for name, each in vars(keras.applications).items() if name[0].isupper()]
    return sorted({member.__module__.rpartition(".")[2] for member in members})


def job(family: str) -> Job:
    if family not in _SMALLEST:
        raise NoRecipe("its smallest member is not known")
    member, side = _SMALLEST[family]
    build = getattr(keras.applications, member)
    model = build(weights=None, input_shape=(side, side, 3), classes=3)
    # Frozen, as in fine-tuning. The statistics of two tiny images would make any rounding chaotic.
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.trainable = False
    images = np.random.default_rng(0).uniform(0, 1, (2, side, side, 3)).astype("float32")
    return Job(model, [(images, np.array([0, 1], "int32"))], "sparse_categorical_crossentropy")
