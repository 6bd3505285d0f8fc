"""Writes the compiler's output for each region into a folder, with an index."""

from __future__ import annotations

import contextlib
import json
import pathlib
import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_xla_guard._build.region import Region
from keras_xla_guard._diagnose import errors
from keras_xla_guard._diagnose.target import device_type, is_present
from keras_xla_guard._explain.compiler_process import compile_elsewhere, job_for
from keras_xla_guard._trial.lowering import compiler_ir, readable_form

_INDEX_VERSION = 1
_OWN_FILE = re.compile(r"region_\d+/((optimized_)?hlo\.txt|llvm/[\w.-]+\.ll)")


def write_ir(
    name: str,
    deterministic: bool,
    regions: Sequence[tuple[Region, list[tf.Tensor] | None]],
    folder: pathlib.Path,
) -> pathlib.Path:
    """Each region comes with its example inputs, if it has any. Returns the index's path."""
    folder.mkdir(parents=True, exist_ok=True)
    jobs = {
        region: job_for(region, inputs, deterministic)
        for region, inputs in regions
        if inputs is not None and is_present(region.plan.colour.device)
    }
    compiled = dict(zip(jobs, compile_elsewhere(list(jobs.values())), strict=True))
    _remove_earlier_output(folder)
    entries = []
    for number, (region, inputs) in enumerate(regions, 1):
        texts, note = compiled[region] if region in compiled else _lowered(region, inputs)
        files = {f"region_{number}/{file}": text for file, text in texts.items()}
        for file, text in files.items():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_text(text, encoding="utf-8")
        entries.append({"region": number, "note": note, "files": list(files), **_contents(region)})
    index = {"version": _INDEX_VERSION, "function": name, "regions": entries}
    (folder / "index.json").write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
    return folder / "index.json"


def _remove_earlier_output(folder: pathlib.Path) -> None:
    """Only what an earlier index lists, since the folder may hold the user's files too."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        regions = json.loads((folder / "index.json").read_bytes())["regions"]
        for file in filter(_OWN_FILE.fullmatch, (f for each in regions for f in each["files"])):
            (folder / file).unlink(missing_ok=True)


def _lowered(region: Region, inputs: list[tf.Tensor] | None) -> tuple[dict[str, str], str]:
    if inputs is None:
        return {}, "Only a real step can tell the sizes of its inputs."
    kind = device_type(region.plan.colour.device)
    try:
        hlo = compiler_ir(region, inputs, "hlo", kind)
    except (ValueError, tf.errors.OpError) as error:
        return {}, f"It cannot be lowered without a {kind}: {errors.gist(str(error))}"
    return {"hlo.txt": hlo}, f"Optimized HLO and LLVM IR need a {kind}, and this machine has none."


def _contents(region: Region) -> dict[str, Any]:
    # HLO gives each instruction's op as `op_name`, which leads from there to the layer.
    layer_of = {
        name: node.origin.layer
        for name, node in readable_form(region).nodes.items()
        if node.origin.layer and node.op != "Const"
    }
    return {
        "device": device_type(region.plan.colour.device),
        "layers": list(dict.fromkeys(layer_of.values())),
        "layer_of_op": layer_of,
    }
