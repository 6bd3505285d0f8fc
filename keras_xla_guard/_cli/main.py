"""Reads the command line and hands it to a subcommand."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from keras_xla_guard import __version__
from keras_xla_guard._cli import doctor, explain, run, why
from keras_xla_guard._cli.refusal import Refusal
from keras_xla_guard._report.text import printable

_NAME = "keras-xla-guard"
_COMMANDS = {"why": why, "run": run, "explain": explain, "doctor": doctor}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = argparse.ArgumentParser(
        prog=_NAME, description="XLA for any Keras or TensorFlow model.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"{_NAME} {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands")
    for name, module in _COMMANDS.items():
        about = module.__doc__
        module.add_arguments(
            commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        )
    arguments = parser.parse_args(argv)
    try:
        return _COMMANDS[arguments.command].main(arguments)
    except Refusal as refusal:
        print(f"{_NAME}: {printable(str(refusal))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
