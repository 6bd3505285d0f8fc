"""A tiny model around each layer: a trainable gain, the layer, and a linear head."""

from __future__ import annotations

import inspect
import re
import tempfile
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from benchmarks.sweep.recipe import BATCH, Job, construct

_REQUIRED: dict[str, Any] = {
    **dict.fromkeys("filters kernel_size pool_size output_size n num_heads key_dim".split(), 2),
    **dict.fromkeys("head_dim num_query_heads max_number".split(), 2),
    **dict.fromkeys("units output_dim".split(), 3),
    **dict.fromkeys("rate stddev factor height_factor width_factor scale".split(), 0.3),
    **dict.fromkeys("height width num_bins input_dim".split(), 6),
    "num_key_value_heads": 1,
    "activation": "gelu",
    "axes": -1,
    "dims": (2, 1),
    "equation": "abc,cd->abd",
    "output_shape": (3, 2),
    "target_shape": (4, 3),
    "function": keras.ops.tanh,
}

# For defaults that do nothing, take minutes or need large inputs. Inner layers are new each time.
_ARGUMENTS: dict[str, Callable[[], dict[str, Any]]] = {
    "ActivityRegularization": lambda: dict(l1=0.1, l2=0.1),
    "AugMix": lambda: dict(num_chains=1, chain_depth=1),
    "Bidirectional": lambda: dict(layer=layers.LSTM(2)),
    "CategoryEncoding": lambda: dict(num_tokens=6),
    "ContrastLimitedAdaptiveHistogramEqualization": lambda: dict(tile_grid_size=(2, 2)),
    "Cropping2D": lambda: dict(cropping=1),
    "Discretization": lambda: dict(bin_boundaries=[-0.5, 0.0, 0.5]),
    "Equalization": lambda: dict(bins=4),
    "GroupNormalization": lambda: dict(groups=2),
    "IntegerLookup": lambda: dict(vocabulary=[1, 3, 4]),
    "MelSpectrogram": lambda: dict(fft_length=16, sequence_stride=8, num_mel_bins=3),
    "Normalization": lambda: dict(mean=0.5, variance=2.0),
    "Pipeline": lambda: dict(layers=[layers.Rescaling(0.5), layers.Dropout(0.3)]),
    "RNN": lambda: dict(cell=layers.SimpleRNNCell(3)),
    "RandAugment": lambda: dict(num_ops=1),
    "RandomColorJitter": lambda: dict(
        brightness_factor=0.2, contrast_factor=0.2, saturation_factor=0.2, hue_factor=0.2
    ),
    "RandomPosterization": lambda: dict(factor=4),
    "RandomShear": lambda: dict(x_factor=0.3, y_factor=0.3),
    "STFTSpectrogram": lambda: dict(frame_length=8, frame_step=4, fft_length=8),
    "Solarization": lambda: dict(addition_factor=0.2, threshold_factor=0.5),
    "SpectralNormalization": lambda: dict(layer=layers.Dense(3)),
    "StackedRNNCells": lambda: dict(cells=[layers.GRUCell(2), layers.SimpleRNNCell(2)]),
    "StringLookup": lambda: dict(vocabulary=["a", "b c"]),
    "TextVectorization": lambda: dict(vocabulary=["a", "b"], output_sequence_length=3),
    "TimeDistributed": lambda: dict(layer=layers.Dense(3)),
}

_SHAPES = {"RepeatVector": (4,), "Dot": (4,), "MelSpectrogram": (32,), "STFTSpectrogram": (32, 1)}
_ON_INTEGERS = "CategoryEncoding Embedding HashedCrossing Hashing IntegerLookup ReversibleEmbedding"
_ON_STRINGS = "StringLookup TextVectorization"
_ON_A_LIST = (
    "Add AdditiveAttention Attention Average Concatenate Dot HashedCrossing Maximum Minimum "
    "Multiply Subtract"
)
_ON_TWO_ARGUMENTS = "GroupedQueryAttention MultiHeadAttention"


def job(cls: type, differentiate: bool = True) -> Job:
    """With `differentiate`, a weight comes before the layer, so that its gradient is tested."""
    rng, name = np.random.default_rng(0), cls.__name__
    count = 2 if name in f"{_ON_A_LIST} {_ON_TWO_ARGUMENTS}".split() else 1
    steps = [[tf.constant(_draw(cls, rng)) for _ in range(count)] for _ in range(2)]
    inputs = [keras.Input(x.shape[1:], dtype=x.dtype.name) for x in steps[0]]
    fed = [_Gain()(x) if differentiate and x.dtype == "float32" else x for x in inputs]
    features = layers.Flatten()(keras.ops.cast(_apply(cls, fed), "float32"))
    model = keras.Model(inputs, layers.Dense(1)(features))
    return Job(model, [(x, rng.normal(size=(BATCH, 1)).astype("float32")) for x in steps])


class _Gain(layers.Layer):
    def build(self, shape: tuple[int, ...]) -> None:
        # One weight for each position, so that a misplaced gradient shows. Below 1, so that
        # images stay inside their range of values.
        self.gain = self.add_weight(shape[1:], keras.initializers.Constant(0.9))

    def call(self, x: Any) -> Any:
        return x * self.gain

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape


def _draw(cls: type, rng: np.random.Generator) -> np.ndarray:
    name = cls.__name__
    if name in _ON_STRINGS.split():
        return rng.choice(["a", "b c", "A, b!", "d"], (BATCH, 1))
    if name in _ON_INTEGERS.split():
        return rng.integers(0, 6, (BATCH, 1 if name == "HashedCrossing" else 3))
    if "image_preprocessing" in cls.__module__:
        return rng.uniform(size=(BATCH, 8, 8, 3)).astype("float32")
    shape: tuple[int, ...] = _SHAPES.get(name, (3, 4))
    if rank := re.search(r"(\d)D", name):
        time = (2,) if "LSTM" in name else ()
        shape = (*time, *[4] * int(rank[1]), 2)
    values = rng.normal(size=(BATCH, *shape)).astype("float32")
    if name == "Masking":
        values[::2, -1] = 0
    return values


def _apply(cls: type, inputs: list[Any]) -> Any:
    name = cls.__name__
    if name == "InputLayer":
        return inputs[0]  # Every functional model starts with one.
    if name == "TFSMLayer":
        return _reloaded(cls)(inputs[0])
    arguments = _ARGUMENTS.get(name, dict)()
    if "value_range" in inspect.signature(cls).parameters:
        arguments["value_range"] = (0, 1)
    layer = construct(cls, _REQUIRED, **arguments)
    if name.endswith(("Cell", "Cells")):
        layer = layers.RNN(layer)
    if name == "Equalization":
        # Called directly, it returns its symbolic input, which Keras takes for a cycle.
        layer = layers.Lambda(layer, output_shape=inputs[0].shape[1:])
    return layer(inputs) if name in _ON_A_LIST.split() else layer(*inputs)


def _reloaded(cls: type) -> Any:
    module = tf.Module()
    module.kernel = tf.Variable(np.linspace(-1, 1, 8, dtype="float32").reshape(4, 2))
    module.serve = tf.function(
        lambda x: tf.tanh(x @ module.kernel), [tf.TensorSpec((None, 3, 4))], autograph=False
    )
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder)
        return cls(folder)
