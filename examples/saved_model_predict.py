"""Predict in XLA from a SavedModel that takes strings, without the code that made it."""

import os
import tempfile

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Read when TensorFlow is imported.

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from keras_xla_guard import guard


def export_model(folder: str) -> None:
    """Stands for whoever made the model. It knows nothing of the guard."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((2,), dtype="string"),
            layers.Hashing(1000),
            layers.Embedding(1000, 32),
            layers.Flatten(),
            layers.Dense(128, activation="relu"),
            layers.Dense(128, activation="relu"),
            layers.Dense(3, activation="softmax"),
        ]
    )
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", model.call, [tf.TensorSpec((None, 2), tf.string)])
    archive.write_out(folder)


def main() -> None:
    visits = tf.constant([["lisbon", "phone"], ["osaka", "laptop"], ["quito", "tablet"]])
    with tempfile.TemporaryDirectory() as folder:
        export_model(folder)
        loaded = tf.saved_model.load(folder)
        serve = guard(loaded.serve, mode="xla")
        scores = serve(visits).numpy()
        difference = np.abs(scores - loaded.serve(visits).numpy()).max()
    print(f"Predicted classes: {scores.argmax(axis=1)}")
    print(f"Largest difference from the plain graph: {difference:.1e}")


if __name__ == "__main__":
    main()
