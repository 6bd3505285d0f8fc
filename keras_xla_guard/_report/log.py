"""Shows messages through absl's logger, without changing the user's logging set-up."""

from __future__ import annotations

import logging
import sys

from absl import logging as absl_logging


def emit(message: str, *, is_warning: bool = False, on_a_new_line: bool = False) -> None:
    logger = absl_logging.get_absl_logger()
    level = logging.WARNING if is_warning else logging.INFO
    if logger.disabled or logger.manager.disable >= level:
        return
    # The default level hides information, so only a stricter one is the user's choice.
    if logger.getEffectiveLevel() > logging.WARNING:
        return
    if on_a_new_line:
        print(flush=True)
    record = logger.makeRecord(logger.name, level, __file__, 0, "%s", (message,), None)
    if logger.hasHandlers():
        logger.handle(record)
    else:
        # `absl.logging.info` would install a root handler, and so disable `basicConfig`.
        logging.StreamHandler(sys.stderr).handle(record)
