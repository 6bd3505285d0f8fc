"""From a failed trial to the next policy, on hand-drawn graphs."""

import pytest
from drawing import draw, named, stages

from keras_xla_guard._partition.plan import Policy
from keras_xla_guard._partition.planner import make_plan
from keras_xla_guard._trial.ladder import retreat
from keras_xla_guard._trial.outcomes import Failed, Fault

pytestmark = pytest.mark.core


@pytest.fixture
def graph():
    return draw("a = Sin x", "b = Exp a", "c = Sin b", "d = Sin c", "e = Sin d", results="e")


def after(graph, policy, fault, culprit=None, **details):
    plan = make_plan(graph, policy)
    failure = Failed(fault, "It broke.", culprit and named(graph, culprit), **details)
    return retreat(graph.graph, policy, plan, plan.regions[-1], failure)


def test_a_named_op_goes_outside_alone(graph):
    policy = after(graph, Policy(), Fault.WRONG_RESULT, "c")
    assert stages(graph, policy) == [["a", "b"], "c", ["d", "e"]]
    assert policy.excluded[named(graph, "c")].id == "wrong-result"


def test_a_missing_kernel_takes_every_op_of_its_type(graph):
    policy = after(graph, Policy(), Fault.COMPILE_ERROR, "c", is_general=True)
    assert stages(graph, policy) == ["a", ["b"], "c", "d", "e"]


def test_the_third_failure_of_a_type_takes_the_rest(graph):
    policy = Policy()
    for culprit in "ac":
        policy = after(graph, policy, Fault.COMPILE_ERROR, culprit)
    assert stages(graph, policy)[-1] == ["d", "e"]
    assert stages(graph, after(graph, policy, Fault.COMPILE_ERROR, "d"))[-2:] == ["d", "e"]


def test_without_a_culprit_the_region_runs_plain(graph):
    policy = after(graph, Policy(), Fault.COMPILE_ERROR)
    assert stages(graph, policy) == list("abcde")
    assert {reason.id for reason in policy.excluded.values()} == {"region-plain"}


def test_too_little_memory_blames_no_op(graph):
    assert after(graph, Policy(), Fault.OUT_OF_MEMORY) is None
