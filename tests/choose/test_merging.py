"""The choice between merged and single steps, driven with numbers."""

import pytest

from keras_xla_guard._choose.merging import MergingRace, proposal_for


def raced(single, merged, steps_per_epoch, size=8):
    race, now = MergingRace(), 0.0
    for _ in range(200):
        left = steps_per_epoch
        while left:
            steps = race.steps_to_merge(now, left, size)
            assert steps <= min(left, size)
            now += steps * merged if steps > 1 else single
            left -= max(steps, 1)
        now += 100  # Validation and checkpoints must not count.
    return race


@pytest.mark.parametrize("steps_per_epoch", [5, 9, 100])
@pytest.mark.parametrize("merged, wins", [(0.4, True), (0.99, False), (1.3, False)])
def test_merging_is_kept_only_if_it_is_faster(merged, wins, steps_per_epoch):
    race = raced(1.0, merged, steps_per_epoch)
    assert race.ratio == pytest.approx(merged) and race.has_won is wins


def test_longer_steps_come_in_smaller_groups_and_then_alone():
    sizes = [proposal_for(each, 50, 1000, False, True) for each in (1e-4, 0.01, 0.025, 1.0)]
    assert [each and each.size for each in sizes] == [32, 8, None, None]


def test_so_do_larger_batches():
    sizes = [proposal_for(1e-3, 50, each << 20, False, False) for each in (0, 3, 9)]
    assert [each and each.size for each in sizes] == [32, 8, None]


def test_steps_run_at_once_only_on_a_cpu_and_if_they_change_nothing():
    lanes = {
        (is_pure, is_cpu): proposal_for(1e-3, 10, 1000, is_pure, is_cpu).lanes
        for is_pure in (False, True)
        for is_cpu in (False, True)
    }
    assert [key for key, count in lanes.items() if count > 1] == [(True, True)]
