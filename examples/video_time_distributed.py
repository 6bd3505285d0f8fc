"""A video classifier: a CNN on each frame, then an LSTM that tells which way a square moves."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Read when TensorFlow is imported.

import keras
import numpy as np
from keras import layers

from keras_xla_guard import guard

FRAMES, SIZE = 5, 16
DIRECTIONS = np.array([(0, 1), (0, -1), (1, 0), (-1, 0)])


def make_clips(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    clips = rng.normal(0, 0.05, (count, FRAMES, SIZE, SIZE, 1)).astype("float32")
    labels = rng.integers(len(DIRECTIONS), size=count)
    for clip, label in zip(clips, labels, strict=True):
        start = rng.integers(FRAMES - 1, SIZE - FRAMES - 1, size=2)
        for time, frame in enumerate(clip):
            row, column = start + time * DIRECTIONS[label]
            frame[row : row + 3, column : column + 3] = 1
    return clips, labels


def make_model() -> keras.Model:
    frame_encoder = keras.Sequential(
        [
            keras.Input((SIZE, SIZE, 1)),
            layers.Conv2D(8, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
        ]
    )
    return keras.Sequential(
        [
            keras.Input((FRAMES, SIZE, SIZE, 1)),
            layers.TimeDistributed(frame_encoder),
            layers.LSTM(32),
            layers.Dense(len(DIRECTIONS), activation="softmax"),
        ]
    )


def main() -> None:
    keras.utils.set_random_seed(0)
    model = guard(make_model(), mode="xla")
    model.compile(
        keras.optimizers.Adam(5e-3), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    model.fit(*make_clips(512, seed=0), epochs=6, verbose=0)
    _, accuracy = model.evaluate(*make_clips(128, seed=1), verbose=0)
    print(f"Test accuracy: {accuracy:.1%}")


if __name__ == "__main__":
    main()
