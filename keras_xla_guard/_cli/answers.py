"""The text that `why` prints. It quotes only names, so that a log's form cannot change it."""

from __future__ import annotations

import textwrap

from keras_xla_guard._cli.causes import cause_of
from keras_xla_guard._compat.attributes import ARGUMENT_OP
from keras_xla_guard._diagnose.errors import Failure
from keras_xla_guard._diagnose.installation import DEFECTS

_CHECK = "Run once with jit_compile=False. If the error stays, XLA is not the cause."
_HOW = (
    "    model.fit(..., callbacks=[keras_xla_guard.XlaGuard()])\n"
    "    @keras_xla_guard.guard             # in place of @tf.function(jit_compile=True)\n"
    "    keras-xla-guard run train.py       # without editing the script"
)
_HEADLINES = {
    **dict.fromkeys(DEFECTS, "The installation is the cause, and not the model."),
    "slow-folding": "There is no error, but XLA is slow to compile.",
    "compile-error": "XLA failed, for a reason that is not known.",
    "shapes": "XLA may be the cause.",
    "switched-off": "There is no error, but the model runs without XLA.",
}


def answer(failure: Failure | None) -> str:
    if failure is None:
        return "The cause is not known: no error was found. Pass the whole output, with stderr."
    if failure.cause in ("not-xla", "unclear"):
        is_clear = failure.cause == "not-xla"
        lines = ["XLA is not the cause." if is_clear else "The cause is not known.", ""]
        what = "Nothing in the last error comes from XLA." if is_clear else "It may be XLA's error."
        lines += [*_place(failure), "What happened", _paragraph(what)]
        return "\n".join([*lines, "To make sure", _paragraph(_CHECK)])
    cause = cause_of(failure)
    lines = [_HEADLINES.get(failure.cause, "XLA is the cause."), "", *_place(failure)]
    lines += ["What happened", _paragraph(cause.what.format(op=failure.op or "this op"))]
    if failure.cause in DEFECTS:
        check = "`keras-xla-guard doctor` then tells whether XLA works."
        return "\n".join([*lines, "The fix", _paragraph(f"{cause.by_hand} {check}")])
    if not cause.remedy:
        return "\n".join([*lines, "The fix", _paragraph(f"{cause.by_hand} The guard cannot help.")])
    ids = " or ".join(f"[{finding}]" for finding in cause.findings)
    remedy = f"The guard {cause.remedy}" + (f" Its report may call this {ids}." if ids else "")
    lines += ["The fix", _paragraph(f"{remedy} Use one of:"), _HOW]
    return "\n".join([*lines, "Without the guard", _paragraph(cause.by_hand)])


def _place(failure: Failure) -> list[str]:
    op = "An input" if failure.op == ARGUMENT_OP else failure.op
    if not failure.node or failure.node == op:
        return ["Op", f"  {op}"] if op else []
    return ["Op", f"  {op}, at node {failure.node}" if op else f"  Node {failure.node}"]


def _paragraph(text: str) -> str:
    return textwrap.fill(
        text, 96, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False
    )
