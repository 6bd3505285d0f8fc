"""The Keras callback."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from keras_xla_guard._compat.keras_callbacks import Callback
from keras_xla_guard._entry import models
from keras_xla_guard._faults import contain
from keras_xla_guard._options import GuardOptions, listing_options, parse_options
from keras_xla_guard._report.functions import FunctionReport

if TYPE_CHECKING:
    from typing_extensions import Unpack


class XlaGuard(Callback):
    """Guards the model that it is passed to, for this call and for later ones.

    ```python
    model.fit(x, y, callbacks=[XlaGuard()])
    ```

    Args:
        **options: As for `guard`.
    """

    @listing_options
    def __init__(self, **options: Unpack[GuardOptions]) -> None:
        super().__init__()
        self._options = parse_options(options)
        self._state: models.ModelGuard | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the options, and guards whichever model it is given next."""
        return dict(vars(self), _state=None)

    def reports(self) -> tuple[FunctionReport, ...]:
        return self._state.reports() if self._state else ()

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        # Keras calls this before it makes its step function.
        if model is not None:
            try:
                self._state = models.guard_model(model, self._options)
            except Exception as error:
                contain(error, models.ModelGuard(self._options).general.note)
