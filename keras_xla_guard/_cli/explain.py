"""Say what XLA makes of a saved model: every obstacle, and where each op would run."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys

from keras_xla_guard._cli import model_files, shapes
from keras_xla_guard._cli.native_output import redirected, start_quietly
from keras_xla_guard._cli.refusal import Refusal, reason
from keras_xla_guard._report.report import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a .keras file, an .h5 file or a SavedModel folder")
    add(
        "--shape",
        action="append",
        default=[],
        metavar="[NAME=]SIZES[:DTYPE]",
        help="an input's shape with its batch size, such as 8,224,224,3; once for each input",
    )
    add("--signature", metavar="NAME", help="of a SavedModel; default: serving_default")
    add("--device", type=str.upper, choices=("CPU", "GPU"), help="GPU works without one")
    add("--json", action="store_true", help="print the report as JSON")
    add("--html", metavar="FILE", help="also save the report as one HTML page")
    add("--ir", metavar="FOLDER", help="also save each region's HLO and LLVM IR")
    add("--strict", action="store_true", help="exit with 1 if anything stays outside XLA")
    add(
        "--no-safe-mode",
        action="store_true",
        help="let Keras run Python code that is stored in the file; only for files you trust",
    )


def main(arguments: argparse.Namespace) -> int:
    # What can be refused without TensorFlow is refused before the wait for it.
    given = [shapes.parse(text) for text in arguments.shape]
    kind = model_files.kind_of(arguments.model)
    if arguments.signature and kind != model_files.SAVED_MODEL:
        raise Refusal(f"--signature is for a SavedModel, and {arguments.model} is a Keras model.")
    if arguments.ir and os.path.isfile(arguments.ir):
        raise Refusal(f"--ir takes a folder, and {arguments.ir} is a file.")
    start_quietly()
    with contextlib.redirect_stdout(sys.stderr), redirected(1, to=2):
        report = _explain(arguments, kind, given)
    print(json.dumps(report.to_dict(), indent=2) if arguments.json else report)
    return int(arguments.strict and not report.is_strict)


def _explain(arguments: argparse.Namespace, kind: str, given: list[shapes.Given]) -> Report:
    from keras_xla_guard import explain
    from keras_xla_guard._cli import examples, loading

    loaded = loading.load(arguments.model, kind, arguments.signature, not arguments.no_safe_mode)
    if not loaded.inputs and not given and kind != model_files.SAVED_MODEL:
        raise Refusal(
            f"{arguments.model} does not say what inputs it takes. Give each, as in --shape 8,32"
        )
    inputs = examples.make(loaded.inputs, given)
    try:
        report = explain(loaded.target, *loaded.arguments(inputs), device=arguments.device)
    except Exception as error:
        used = " and ".join(str(tuple(each.shape)) for each in inputs)
        raise Refusal(
            f"{arguments.model} does not run on made-up inputs of shape {used}: {reason(error)}"
        ) from None
    for path, save in ((arguments.html, Report.save_html), (arguments.ir, Report.save_ir)):
        try:
            if path is not None:
                save(report, path)
        except OSError as error:
            raise Refusal(f"cannot write {path}: {error.strerror or error}.") from None
    return report
