"""Ordinary scripts on small models, whose time is mostly outside their steps.

Each takes the function that adds the guard's line. Changing a size makes earlier results
incomparable.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import keras
import numpy as np
from keras import layers

Wrap = Callable[[keras.Model], keras.Model]


def _dense(inputs: int, outputs: int, loss: str, activation: str | None = None) -> keras.Model:
    keras.utils.set_random_seed(0)
    hidden = [layers.Dense(64, "relu"), layers.Dropout(0.1), layers.Dense(32, "relu")]
    model = keras.Sequential([keras.Input((inputs,)), *hidden, layers.Dense(outputs, activation)])
    model.compile("adam", loss, metrics=["mae"])
    return model


def house_prices(wrap: Wrap) -> None:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 20))
    y = np.tanh(x @ rng.normal(size=20)) + x[:, 0] * x[:, 1]
    model = wrap(_dense(20, 1, "huber"))
    plateau = keras.callbacks.ReduceLROnPlateau(patience=5)
    model.fit(x, y, epochs=40, validation_split=0.2, callbacks=[plateau])
    model.predict(x)


def contextual_bandit(wrap: Wrap) -> None:
    rng = np.random.default_rng(0)
    model, payoffs = wrap(_dense(8, 4, "mse")), rng.normal(size=(8, 4))
    for _ in range(60):
        context = rng.normal(size=(1, 8))
        values = model.predict(context, verbose=0)
        arm = values.argmax()
        values[0, arm] = (context @ payoffs)[0, arm]
        model.fit(context, values, verbose=0)


def generated_signals(wrap: Wrap) -> None:
    rng = np.random.default_rng(0)

    def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        while True:
            rates = rng.integers(1, 6, 32)
            yield np.sin(rates[:, None] * np.linspace(0, 6, 48) + rng.random((32, 1))), rates - 1

    model = wrap(_dense(48, 5, "sparse_categorical_crossentropy", "softmax"))
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    callbacks = [keras.callbacks.TerminateOnNaN()]
    model.fit(batches(), steps_per_epoch=400, epochs=8, callbacks=callbacks, verbose=2)
