"""When a compilation is worth its seconds, on plain numbers."""

import pytest

from keras_xla_guard import _host as host
from keras_xla_guard._choose.budget import Account, Budget, Outlook
from keras_xla_guard._choose.chooser import Chooser, Rule

pytestmark = pytest.mark.core


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(host, "cores", lambda: 2)


def allows(outlook, step_seconds, steps_so_far=0, account=None, share=1.0):
    budget = Budget({"MatMul": 850}, True, account or Account())
    budget.book(outlook)
    budget.usage.count((), False, steps_so_far)
    budget.usage.record((), False, step_seconds)
    budget.book(outlook)
    return budget.allows(outlook, step_seconds, 0.3, share)


def test_it_counts_seconds_and_not_steps():
    assert allows(Outlook(steps_left=5, is_exact=True), 10)
    assert not allows(Outlook(steps_left=2000, is_exact=True), 1e-3)


def test_a_large_model_compiles_in_a_job_of_twice_its_compilation():
    def allows_job_of(seconds):
        budget = Budget({"MatMul": 2500}, True, Account())
        return budget.allows(Outlook(steps_left=seconds / 0.05, is_exact=True), 0.05, 0.35)

    assert allows_job_of(20) and not allows_job_of(10)


def test_a_job_of_unknown_length_has_to_show_itself_long():
    assert not allows(Outlook(), 0.01, steps_so_far=20)
    assert allows(Outlook(), 0.01, steps_so_far=5000)


def test_a_known_end_is_not_overridden_by_a_guess():
    assert not allows(Outlook(steps_left=10, is_exact=True), 0.01, steps_so_far=5000)


def test_a_rare_shape_needs_a_longer_job():
    outlook = Outlook(steps_left=3000, is_exact=True)
    assert allows(outlook, 0.01) and not allows(outlook, 0.01, share=0.02)


def test_earlier_folds_count_and_so_do_their_losses():
    outlook = Outlook(steps_left=300, is_exact=True)
    assert not allows(outlook, 0.01)
    assert allows(outlook, 0.01, account=Account(step_seconds=30))
    assert not allows(outlook, 0.01, account=Account(step_seconds=30, lost=3))


def test_a_plan_does_not_pay_for_a_rare_shape():
    chooser = Chooser(Rule.TIMED, Budget({"Mul": 500}, True, Account()))
    for length in [*range(50)] * 3 + [0] * 50:
        chooser.usage.count((length,), in_xla=False)
        chooser.usage.record((length,), False, 0.01)
    outlook = Outlook(1, 1000, is_exact=True)
    earns = [
        chooser.earns_first_shape((n,), chooser.usage.frequency((n,)), outlook) for n in (0, 1)
    ]
    assert earns == [True, False]
