"""A CNN that stock XLA cannot train, trained in XLA by adding one callback."""

import os
import warnings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # Read when TensorFlow is imported.

import keras
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from keras_xla_guard import XlaGuard

EPOCHS = 12


def make_model(jit_compile: bool) -> keras.Model:
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            layers.RandomRotation(0.03, name="rotate"),
            layers.Conv2D(32, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(name="pool"),
            layers.Flatten(),
            layers.Dropout(0.2, name="dropout"),
            layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(
        keras.optimizers.Adam(5e-3),
        "sparse_categorical_crossentropy",
        metrics=["accuracy"],
        jit_compile=jit_compile,
    )
    return model


def try_stock_xla(images: tf.Tensor, labels: tf.Tensor) -> str:
    """What `jit_compile=True` does with this model, in one line."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The line returned below says the same.
            model = make_model(jit_compile=True)
        model.fit(images, labels, verbose=0)
    except tf.errors.OpError as error:
        lines = error.message.splitlines()
        cause = next((line for line in reversed(lines) if "XLA" in line), lines[0])
        return f"{type(error).__name__}: {cause.strip()[:150]}"
    return "It compiles." if model.jit_compile else "Keras turns XLA off for the whole model."


def main() -> None:
    tf.config.experimental.enable_op_determinism()
    digits = load_digits()
    images = digits.images[..., None].astype("float32") / 16
    x_train, x_test, y_train, y_test = train_test_split(images, digits.target, random_state=0)

    print("With jit_compile=True:", flush=True)
    print(try_stock_xla(x_train[:32], y_train[:32]))

    print('\nWith callbacks=[XlaGuard(mode="xla")]:', flush=True)
    model = make_model(jit_compile=False)
    model.fit(x_train, y_train, epochs=EPOCHS, verbose=0, callbacks=[XlaGuard(mode="xla")])
    _, accuracy = model.evaluate(x_test, y_test, verbose=0)
    print(f"\nTest accuracy: {accuracy:.1%}")


if __name__ == "__main__":
    main()
