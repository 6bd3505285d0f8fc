"""Regions and layouts, on hand-drawn graphs. XLA has no kernel for Dawsn."""

import pytest
from drawing import draw, named, stages

from keras_xla_guard._diagnose.obstacles import Unreported
from keras_xla_guard._partition.layout import Layout, layout_of
from keras_xla_guard._partition.plan import Policy
from keras_xla_guard._partition.planner import make_plan

pytestmark = pytest.mark.core


def test_an_op_without_a_kernel_parts_what_is_before_it_from_what_follows():
    graph = draw("a = Sin x", "b = Dawsn a", "c = Cos b", results="c")
    assert stages(graph) == [["a"], "b", ["c"]]


def test_ops_outside_that_are_independent_share_one_gap():
    graph = draw("a = Sin x", "b = Dawsn a", "c = Cos x", "d = Dawsn c", "e = Mul b d", results="e")
    assert stages(graph) == [["a", "c"], "b", "d", ["e"]]


def test_an_update_waits_for_the_last_region():
    graph = draw(
        "a = Sin x", "w = AssignAddVariableOp v a", "b = Dawsn a", "c = Cos b", results="c"
    )
    assert stages(graph) == [["a"], "b", ["w", "c"]]


def test_a_control_edge_keeps_an_update_ahead_of_an_op_outside():
    lines = "a = Sin x", "w = AssignAddVariableOp v a", "b = Dawsn x ^w", "c = Cos b"
    assert stages(draw(*lines, results="c")) == [["a", "w"], "b", ["c"]]


def test_a_region_with_too_little_work_is_left_to_plain_kernels():
    graph = draw("a = Sin x", "b = Dawsn a", "c = Cos b", "d = Exp c", results="d")
    assert stages(graph, Policy(least_work=2)) == ["a", "b", ["c", "d"]]


def test_the_policy_can_exclude_an_op_and_cut_a_region():
    graph = draw("a = Sin x", "b = Cos a", "c = Exp b", results="c")
    assert stages(graph, Policy({named(graph, "b"): Unreported.BY_CHOICE})) == [["a"], "b", ["c"]]
    assert stages(graph, Policy(later_parts={named(graph, "b"): 1})) == [["a", "b"], ["c"]]


@pytest.mark.parametrize(
    "lines, layout",
    [
        (["a = Sin x", "b = Dawsn a", "c = Cos b", "w = AssignAddVariableOp v c"], Layout.ATOMIC),
        (
            ["a = Sin x", "w = AssignAddVariableOp v a", "b = Dawsn x ^w", "c = Cos b"],
            Layout.DIRECT,
        ),
        (["a = Sin x", "w = AssignAddVariableOp v a", "c = Dawsn a"], Layout.DIRECT),
    ],
)
def test_a_step_is_atomic_if_its_last_unit_makes_every_change(lines, layout):
    graph = draw(*lines, results="c")
    assert layout_of(graph, make_plan(graph, Policy())) is layout
