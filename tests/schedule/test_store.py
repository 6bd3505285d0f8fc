"""What a later process reads of a search for a plan."""

import json
import os

import pytest

from keras_xla_guard._cache import plan_files, store
from keras_xla_guard._cache.plan_files import Entry
from keras_xla_guard._cache.store import Store
from keras_xla_guard._schedule.variants import MOST_XLA, PLAIN, Family, Search

# XLA loses on single steps, and wins once they are merged.
TIMES = {PLAIN: 1.0, MOST_XLA: 1.1, MOST_XLA.merged: 0.7}
COMPILED = {MOST_XLA.merged: frozenset([((4, 2),)])}
SEARCH = Search(MOST_XLA, (Family.LOOPS,), TIMES, frozenset([PLAIN.merged]), COMPILED, block=16)


def test_a_search_comes_back_whole(tmp_path):
    plan_files.save("step", Entry(SEARCH), Store(tmp_path))
    search = plan_files.load("step", Store(tmp_path)).search
    assert search == SEARCH and search.fastest() == MOST_XLA.merged


@pytest.mark.parametrize("time", [0, -1, float("nan"), float("inf")])
def test_an_impossible_time_is_refused(time, tmp_path):
    plan_files.save("step", Entry(SEARCH), Store(tmp_path))
    record = json.loads((tmp_path / "step.json").read_text())
    record["times"][0][1] = time
    (tmp_path / "step.json").write_text(json.dumps(record))
    folder = Store(tmp_path)
    assert plan_files.load("step", folder) == Entry()
    assert "impossible" in folder.problems[0]


def test_a_full_folder_loses_its_oldest_files_and_none_of_the_users(tmp_path, monkeypatch):
    old = [f"regions-1/r/{'a' * 64}", f"{'a' * 32}.json", "code-1/m/r/old.pb"]
    names = ["notes.json", *old, "code-1/m/r/new.pb"]
    for age, name in enumerate(names):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, (age, age))
    monkeypatch.setattr(store, "MOST_BYTES", 150)
    plan_files.save("step", Entry(), Store(tmp_path))
    assert [(tmp_path / name).exists() for name in names] == [True, False, False, False, True]
