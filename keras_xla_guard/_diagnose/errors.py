"""Reads XLA's error messages. It needs no TensorFlow, so that `why` starts at once."""

from __future__ import annotations

import dataclasses
import re

from keras_xla_guard._diagnose.installation import DEFECTS

_NODE = re.compile(r"\{\{node ([^}\s]+)\}\}|\bnode '?([\w./>-]+)'?|\bNode: '([^']+)'")
_NOISE = re.compile(
    r"\{\{[^}]*\}\}|\[\[.*?\]\]|\[Op:\w+\]|Graph execution error:|on XLA_\w+_JIT"
    r"|xla_guard_\w+(\[.*?\])?|Python Code Location.*"
    r"|tf2xla conversion failed.*|The op is created at.*|Stack trace for op definition.*",
    re.DOTALL,
)
_LONGEST_GIST = 240

# From here on, text is matched squeezed, because pasting changes spaces, line ends and quotes.
# Every repetition is bounded, so that the time is linear.
_SQUEEZED_OUT = bytes(range(33)) + b"'\"`\\\x7f"
_NAME = r"([\w./>-]{1,500}?)"
_OP = r"(\w{1,80}?)"


def squeeze(text: str) -> str:
    """`text` without spaces, quotes, backslashes and all that is not printable ASCII."""
    return text.encode("ascii", "ignore").translate(None, _SQUEEZED_OUT).decode()


def _wording(*phrases: str) -> list[re.Pattern[str]]:
    # One pattern each: `re` is far faster at a search that starts with fixed text.
    return [re.compile(phrase.replace(" ", "")) for phrase in phrases]


# What only XLA says, by cause. The first cause that matches wins. A group is the op's type.
_CAUSES = {
    **{cause: _wording(*defect.messages) for cause, defect in DEFECTS.items()},
    "no-kernel": _wording(f"No registered {_OP} OpKernel for XLA_"),
    "not-constant": _wording(
        f"with op {_OP} must be a compile-time constant",
        f"to {_OP} operator must be a compile-time constant",
        "must be a compile-time constant",
        "XLA compilation requires that operator arguments",
    ),
    "nondeterministic": _wording(
        "deterministic XLA implementation", "run-to-run determinism is required"
    ),
    "unbounded-loop": _wording(
        "XLA compilation requires a fixed (?:tensor list size|stack size)",
        "inside (?:an)? XLA while_?loop",
    ),
    "empty-list": _wording(
        "dim size 1 greater than dynamic slice dimension: 0",
        r"ignoring set item because the update dim .{1,600}? Check failed",
    ),
    "list-shape": _wording("Invalid TensorList shape", "XLA doesnt support dynamic TensorArray"),
    "list-boundary": _wording(
        "TensorList crossing the XLA/TF boundary",
        "Unsupported type in DataTypeToPrimitiveType: variant",
    ),
    "string": _wording("Unsupported type in DataTypeToPrimitiveType: string"),
    "variable-shape": _wording("cannot be changed after initialization: old shape"),
    "branch-shapes": _wording(
        r"left_branch_shape\.", "Output shapes of then and else branches do not match"
    ),
    "loop-shapes": _wording("shapes of loop body do not match"),
    "no-gradient": _wording(
        "gradient registry has no entry for: (XlaDynamic(?:Update)?Slice)",
        r"gradient registry has no entry for: Xla",
        r"\(op type: (Xla\w{1,80})\)",
    ),
    "mixed-precision": _wording("Seen floating point types of different precisions"),
    "dynamic-size": _wording(
        r"\[(?<=[dfsu\d]\[)[\d,]{0,80}<=\d{1,20}[\],]",
        "Reading input as constant from a dynamic tensor",
        "not supported to have a dynamic dimension",
    ),
    "memory": _wording("Out of memory while trying to allocate"),
    # Newer releases log only the name of the source file, without its folder.
    "abort": _wording(
        r"xla/[\w/]{1,200}\.(?:cc|h):\d{1,6}\]Check failed",
        r"(?:hlo_|xla_|shape_util|layout_util|literal|ir_emitter|algebraic_simpl|dynamic_padder)"
        r"\w{0,40}\.(?:cc|h):\d{1,6}\]Check failed",
        r"(?<![a-z_])shape\.(?:cc|h):\d{1,6}\]Check failed",
    ),
}
# What is XLA's doing only in a message that shows XLA at work.
_CAUSES_UNDER_XLA = {
    "other-device": _wording("Trying to access resource"),
    "dtype": _wording("Complex types not supported", "Unsupported type in DataTypeToPrimitiveType"),
    "shapes": _wording(
        "Input to reshape is a tensor with",
        "Incompatible shapes",
        "Matrix size-incompatible",
        "Cannot concatenate arrays",
        "Dimensions must be equal",
    ),
}
_XLA_AT_WORK = _wording(
    "tf2xla conversion failed",
    r"OP_REQUIRES failed at xla_",
    "Detected unsupported operations when trying to compile",
    "following node is not compilable",
    r"tensorflow\.org/xla/known_issues",
    r"Check failure stack trace.{1,2000}?xla::",
)
# What a log may show without any error.
NOTICES = {
    "slow-folding": _wording("Constant folding an instruction is taking"),
    "switched-off": _wording("Proceeding with jit_compile=False"),
}
_CLEARED = _wording("XLA is not the cause")
_NODES = _wording(
    rf"op_name={_NAME}(?:\}}|source_file|stack_frame)",
    rf"\{{\{{node {_NAME}\}}\}}",
    rf"\[\[node {_NAME}\(defined at",
    f"to node {_NAME} with op",
    f"Detected at node {_NAME} defined at",
    rf"\[\[(?=[A-Za-z]){_NAME}\]\]",
)
_OP_TYPE = re.compile(f"op_type={_OP}op_name")
_CALL = re.compile(r"(Stateful)?PartitionedCall|cluster_|__inference")
# Where a message starts. The named classes are seldom a plain mistake of the user's.
MESSAGE_START = re.compile(
    "Error:|Exception:|OP_REQUIRES|XlaRuntimeError:|JaxRuntimeError:|InternalError:"
)
_MAY_BE_XLA = re.compile(r"XLA|Xla|HLO|jit_compile|experimental_compile|[fsu](?:16|32|64)\[")
_REACH = 30_000


@dataclasses.dataclass(frozen=True)
class Failure:
    # A key of the tables above; or "compile-error" if XLA failed for a cause that is not in them,
    # "not-xla", or "unclear".
    cause: str
    op: str = ""
    node: str = ""
    # Whether XLA has a kernel for the op, but for other types.
    is_dtype: bool = False

    @property
    def is_xla(self) -> bool:
        return self.cause not in (*NOTICES, "not-xla", "unclear")


def read(message: str) -> Failure | None:
    """What one message says, if it is an error. Its spaces, line ends and quotes do not matter."""
    text = squeeze(message)
    if _search(_CLEARED, text):
        return _failure("not-xla", text)
    at_work = _search(_XLA_AT_WORK, text)
    for cause, wording in {**_CAUSES, **(_CAUSES_UNDER_XLA if at_work else {})}.items():
        if match := _search(wording, text):
            return _failure(cause, text, match)
    if at_work:
        return _failure("compile-error", text)
    start = MESSAGE_START.match(text)
    if start is None or start[0] == "OP_REQUIRES":
        return next((Failure(c) for c, wording in NOTICES.items() if _search(wording, text)), None)
    text = text[:_REACH]
    failure = _failure("not-xla", text)
    # A plain kernel's error names its op. One from a launch of XLA names only the call.
    names_only_a_call = not failure.node and ("[Op:__" in text or "{{node" in text)
    if start[0] not in ("Error:", "Exception:") or names_only_a_call or _MAY_BE_XLA.search(text):
        return dataclasses.replace(failure, cause="unclear")
    return failure


def _search(wording: list[re.Pattern[str]], text: str) -> re.Match[str] | None:
    return next(filter(None, (pattern.search(text) for pattern in wording)), None)


def _failure(cause: str, text: str, match: re.Match[str] | None = None) -> Failure:
    if cause in DEFECTS:
        return Failure(cause)  # Whichever op the message names, it was only the first to run.
    at = match.start() if match else 0
    before, after = text[max(0, at - _REACH) : at], text[at : at + _REACH]
    named = _search(_NODES, after) or _search(_NODES, before)
    node = named[1] if named and not _CALL.match(named[1].rpartition("/")[2]) else ""
    typed = match if match and match.groups() else _OP_TYPE.search(after)
    # By default a node is named after its op, with a number if that name is taken.
    last = re.sub(r"(_\d+)+$", "", node.rpartition("/")[2])
    op = typed[1] if typed else last if re.fullmatch(r"[A-Z][A-Za-z0-9]+", last) else ""
    if cause == "no-kernel" and "DT_STRING" in after[:2000]:
        cause = "string"
    return Failure(cause, op, node, "attributesdidntmatch" in after[:2000])


def named_nodes(message: str) -> list[str]:
    """The graph nodes that `message` names. The op at fault comes before the calls around it."""
    return [next(name for name in match.groups() if name) for match in _NODE.finditer(message)]


def lacks_a_kernel(message: str) -> bool:
    return "No registered" in message and "OpKernel" in message


def gist(message: str) -> str:
    """What XLA said, as one short sentence without internal names."""
    text = " ".join(_NOISE.sub("", message).split())
    return text if len(text) <= _LONGEST_GIST else f"{text[:_LONGEST_GIST].rstrip()}..."
