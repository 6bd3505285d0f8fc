"""Free memory is the least that the system and each enclosing control group have left."""

import sys
import types

import psutil
import pytest

from keras_xla_guard import _control_groups as control_groups
from keras_xla_guard import _host as host

SYSTEM = 10_000
VERSION_1, VERSION_2 = "cgroup cgroup rw,memory", "cgroup2 cgroup2 rw"


@pytest.fixture
def free_bytes(tmp_path, monkeypatch):
    """Measures in a made-up hierarchy, whose `groups` each map file names to their contents."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=SYSTEM))
    monkeypatch.setattr(control_groups, "_PROCESS", tmp_path)

    def measure(membership, file_system, groups, root="/"):
        (tmp_path / "cgroup").write_text(f"3:cpu,cpuacct:/elsewhere\n{membership}\n")
        (tmp_path / "mountinfo").write_text(
            f"1 0 0:1 / {tmp_path} rw - ext4 /dev/root rw\n"
            f"2 1 0:2 {root} {tmp_path}/groups rw shared:4 - {file_system}\n"
        )
        for group, files in groups.items():
            folder = tmp_path / "groups" / group
            folder.mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                (folder / f"memory.{name}").write_text(f"{content}\n")
        return host.free_bytes()

    return measure


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has control groups")


@on_linux
@pytest.mark.parametrize(
    "groups, expected",
    [
        ({"a/b": {"max": "max", "current": 5}}, SYSTEM),
        ({"a/b": {"max": 900, "current": 300}}, 600),
        ({"a/b": {"max": "max", "high": 800, "current": 300}}, 500),
        ({"a/b": {"max": 900, "current": 300}, "a": {"max": 1000, "current": 950}}, 50),
        ({"a/b": {}, "": {"max": 700, "current": 300}}, 400),
        ({"a/other": {"max": 1, "current": 1}}, SYSTEM),
        ({"a": {"max": 900, "current": 950}}, 0),
        ({"a": {"max": 900}}, 0),
    ],
)
def test_the_tightest_enclosing_group_decides(free_bytes, groups, expected):
    assert free_bytes("0::/a/b", VERSION_2, groups) == expected


@on_linux
def test_cached_files_are_room_unless_they_are_mapped(free_bytes):
    statistics = "file 800\nshmem 300\nactive_file 200\ninactive_file 300\nfile_mapped 100"
    groups = {"a": {"max": 1000, "current": 900, "stat": statistics}}
    assert free_bytes("0::/a", VERSION_2, groups) == 500


@on_linux
@pytest.mark.parametrize(
    "own, root, folder",
    [("/a/b", "/", "a"), ("/box/a", "/box", "a"), ("/box", "/box", ""), ("/../x", "/", "")],
)
def test_version_1_as_a_host_and_a_container_mount_it(free_bytes, own, root, folder):
    files = {"limit_in_bytes": 1000, "usage_in_bytes": 900, "stat": "total_inactive_file 250"}
    assert free_bytes(f"4:memory:{own}\n0::/", VERSION_1, {folder: files}, root) == 350


@on_linux
def test_version_1_tells_of_a_limit_outside_the_container(free_bytes):
    files = {"limit_in_bytes": 1 << 62, "usage_in_bytes": 100}
    files["stat"] = "hierarchical_memory_limit 400"
    assert free_bytes("4:memory:/box", VERSION_1, {"": files}, "/box") == 300


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_other_systems_have_a_limit_too(free_bytes, monkeypatch, platform):
    monkeypatch.setattr(host, "sys", types.SimpleNamespace(platform=platform))
    assert free_bytes("0::/", VERSION_2, {}) == SYSTEM
