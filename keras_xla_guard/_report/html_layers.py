"""The layers of a model as chips, coloured by where they run."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from keras_xla_guard._report.functions import FunctionReport, LayerPlacement
from keras_xla_guard._report.html_tags import tag

# A longer list is hard to scan, so it is broken into rows at the prefixes of its names.
MOST_IN_ONE_ROW = 40
_FEWEST_IN_A_GROUP = 5
_LEGEND = {
    "xla": "in XLA",
    "xla rewritten": "rewritten",
    "partly": "partly outside",
    "outside": "outside XLA",
}


def layers(function: FunctionReport) -> list[str]:
    if not function.layers:
        return []
    rewritten = {f.layer for f in function.findings if f.kind.outcome == "rewritten"}
    kinds = {layer: _kind(layer, layer.name in rewritten) for layer in function.layers}
    shown = [kind for kind in _LEGEND if kind in kinds.values()]
    legend = tag(
        "div", *(tag("span", _LEGEND[k], kind=f"chip {k}") for k in shown), kind="chips legend"
    )
    groups = _groups(function.layers)
    parts: list[str] = [tag("div", tag("h3", "Layers"), legend, kind="heading")]
    for prefix, members in groups:
        chips = tag("div", *(_chip(each, prefix, kinds[each]) for each in members), kind="chips")
        is_bare = len(groups) == 1 and not prefix
        parts.append(chips if is_bare else tag("div", tag("code", prefix), chips, kind="group"))
    return parts


def _kind(layer: LayerPlacement, is_rewritten: bool) -> str:
    if layer.ops_outside:
        return "partly" if layer.ops_in_xla else "outside"
    return "xla rewritten" if is_rewritten else "xla"


def _chip(layer: LayerPlacement, prefix: str, kind: str) -> str:
    title = f"{layer.name}: {layer.ops_in_xla:,} in XLA, {layer.ops_outside:,} outside"
    return tag("span", layer.name.removeprefix(prefix), kind=f"chip {kind}", title=title)


def _groups(layers: Sequence[LayerPlacement]) -> list[tuple[str, list[LayerPlacement]]]:
    """Neighbours that share an inner model or, in a long list, the first word of their names."""
    is_long = len(layers) > MOST_IN_ONE_ROW

    def prefix_of(layer: LayerPlacement) -> str:
        model, slash, name = layer.name.rpartition("/")
        word, _, rest = name.partition("_")
        return model + slash + (f"{word}_" if is_long and rest and not rest.isdigit() else "")

    groups: list[tuple[str, list[LayerPlacement]]] = []
    for prefix, run in itertools.groupby(layers, prefix_of):
        members = list(run)
        if len(members) < _FEWEST_IN_A_GROUP:
            prefix = prefix[: prefix.rfind("/") + 1]
        if groups and groups[-1][0] == prefix:
            groups[-1][1].extend(members)
        else:
            groups.append((prefix, members))
    return groups
