"""The Keras callback."""

from __future__ import annotations

from typing import Any

import keras

from keras_xla_guard._entry import models
from keras_xla_guard._options import parse_options


class XlaGuard(keras.callbacks.Callback):
    """Guards the model that it is passed to, for this call and for later ones.

    ```python
    model.fit(x, y, callbacks=[XlaGuard()])
    ```

    Args:
        **options: As for `guard`.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._options = parse_options(options)
        self._state: models.ModelGuard | None = None

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        # Keras calls this before it makes its step function.
        if model is not None:
            self._state = models.guard_model(model, self._options)
