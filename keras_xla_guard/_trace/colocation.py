"""Keeps together the ops that the trace has put on one device without naming that device.

An iterator, for one, has a kernel for a GPU, and stays on the host only because of its dataset.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from keras_xla_guard._compat import attributes, tf_internals
from keras_xla_guard._graph.ir import Node


def colocate(nodes: Mapping[Any, Node], first_group: int) -> None:
    """`nodes` has the node for each traced op. Groups are numbered from `first_group` on.

    The trace names the other op, which may be renamed or move into a region. So both get the
    name of a group, which TensorFlow's placer takes just as well.
    """
    by_name = {op.name: (place, node) for place, (op, node) in enumerate(nodes.items())}
    for op, node in nodes.items():
        for group in op.colocation_groups():
            name = group.decode().removeprefix(attributes.COLOCATION_PREFIX)
            if name != op.name and name in by_name:
                place, leader = by_name[name]
                for member in (node, leader):
                    _join(member, f"{attributes.COLOCATION_PREFIX}group_{first_group + place}")


def _join(node: Node, group: str) -> None:
    earlier = (
        node.attrs[attributes.COLOCATION].list.s if attributes.COLOCATION in node.attrs else ()
    )
    groups = list(dict.fromkeys([*earlier, group.encode()]))
    node.set_attr(attributes.COLOCATION, tf_internals.attr_value(list={"s": groups}))
