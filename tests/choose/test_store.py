"""What a later process reads of a search for a plan."""

import json

import pytest

from keras_xla_guard._choose import store
from keras_xla_guard._choose.autotuner import Search
from keras_xla_guard._choose.choice import MOST_XLA, PLAIN, Family
from keras_xla_guard._choose.memory import Entry

# XLA loses on single steps, and wins once they are merged.
SEARCH = Search(
    MOST_XLA, (Family.LOOPS,), times={PLAIN: 1.0, MOST_XLA: 1.1}, merged_shares={MOST_XLA: 0.7}
)


def load_after(edit, folder):
    store.save("step", Entry(SEARCH), str(folder))
    path = folder / "step.json"
    record = json.loads(path.read_text())
    edit(record["search"])
    path.write_text(json.dumps(record))
    return store.load("step", str(folder))


def test_a_plan_that_wins_by_merged_steps_is_still_the_fastest(tmp_path):
    store.save("step", Entry(SEARCH), str(tmp_path))
    search = store.load("step", str(tmp_path)).search
    assert search == SEARCH
    assert search.fastest == MOST_XLA


@pytest.mark.parametrize("share", [0, -1, float("nan"), float("inf")])
def test_an_impossible_merged_share_is_refused(share, tmp_path):
    with pytest.raises(store.UnusableCache, match="impossible time"):
        load_after(lambda search: search.update(merged_shares=[[[], share]]), tmp_path)
