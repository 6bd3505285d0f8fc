"""Read an error from a log, and name the op, the cause and the fix."""

from __future__ import annotations

import argparse
import sys
import zlib
from typing import Any

from keras_xla_guard._cli import answers, cleaning, log_files, scanning
from keras_xla_guard._cli.refusal import Refusal, unreadable
from keras_xla_guard._diagnose.errors import Failure


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "log", metavar="LOG", nargs="?", default="-", help="a file; default: standard input"
    )


def main(arguments: argparse.Namespace) -> int:
    name = "standard input" if arguments.log == "-" else arguments.log
    try:
        if arguments.log == "-":
            if sys.stdin is None:
                raise Refusal("standard input is closed. Name a log, as in `why train.log`.")
            if sys.stdin.isatty():
                end = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
                print(f"Paste the error, then press {end} on a new line.", file=sys.stderr)
            failure = _scan(sys.stdin.buffer, name)
        else:
            with open(name, "rb") as file:
                failure = _scan(file, name)
    except OSError as error:
        raise unreadable(name, error) from None
    except (EOFError, zlib.error):
        raise Refusal(f"{name} is damaged or incomplete.") from None
    print(answers.answer(failure))
    return int(failure is None or failure.cause in ("unclear", "suspect", "compile-error"))


def _scan(file: Any, name: str) -> Failure | None:
    return scanning.last_failure(map(cleaning.clean, log_files.pieces(file, name)))
