"""What the guard would do about each finding that a dry run can have."""

from __future__ import annotations

from keras_xla_guard._report.catalogue import KINDS

_ACTIONS = {
    "control-flow": "Let TensorFlow run the loop or branch, and compile the work inside it.",
    "not-finite-caught": "Discard XLA's results before they reach a variable, and run that step "
    "plain. If it happens again, the op moves outside XLA.",
    "plain-not-finite": "Use plain's results. While steps go on like this, they run without XLA.",
    "pooling-rewritten": "Replace it with an exact, deterministic form that XLA compiles.",
    "random-rewritten": "Make it draw the very numbers of the plain run, inside XLA.",
    "mask-padded": "Pad it to its largest size, and keep the padding out of every result.",
    "loop-bounded": "Work out the number of iterations from the loop's counter, and compile it.",
    "op-rewritten": "Replace it with ops that give the same result and that XLA compiles.",
    "products-merged": "Replace the products and their sum with one matrix product.",
    "updated-in-place": "Make it update that slice alone.",
    "determinism-relaxed": "Switch determinism off while that op alone compiles, and then back on.",
    "data-dependent-constant": "Compute it first, and compile once for each value that recurs.",
    "varying-size": "Give that part a region of its own, so that the rest compiles only once.",
    "recompiled": "Compile the shapes that come first or recur, and run rare ones plain.",
    "shape-limit": "Keep the compiled shapes in XLA, and run every other one plain.",
    "example-fails": "Raise that error. This dry run has compared no results.",
    "not-verified": "Run the region in XLA without the comparison.",
    "region-plain": "Run that region in plain TensorFlow. Other regions stay in XLA.",
    "not-applicable": "Leave everything as it is.",
    "outside-unmatched": "Go on without it.",
    **dict.fromkeys(("out-of-memory", "shape-plain"), "Run that shape in plain TensorFlow."),
    **dict.fromkeys(
        ("guard-fault", "xla-unavailable", "too-large"), "Run the function in plain TensorFlow."
    ),
}
_RUN_OUTSIDE = "Run that op in plain TensorFlow, and compile what is around it."


def action(finding_id: str) -> str:
    kind = KINDS[finding_id]
    return _ACTIONS.get(finding_id, _RUN_OUTSIDE if kind.outcome == "outside" else kind.action)


def title(text: str) -> str:
    return text.replace("was ", "would be ", 1).replace("runs without", "would run without", 1)
