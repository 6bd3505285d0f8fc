"""Two real worker processes on localhost. Starting them is slow, so the tests share two jobs."""

import contextlib
import json
import os
import pathlib
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
from test_distribute import needs_combining

ROOT = pathlib.Path(__file__).parents[2]
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT)}
SECONDS = 200


def free_addresses():
    with socket.socket() as first, socket.socket() as second:
        for each in (first, second):
            each.bind(("localhost", 0))
        return [f"localhost:{each.getsockname()[1]}" for each in (first, second)]


@contextlib.contextmanager
def started(phase, folder):
    cluster, workers = {"worker": free_addresses()}, []
    try:
        for index in range(2):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            command = [sys.executable, ROOT / "tests" / "runtime" / "worker.py", phase, folder]
            environment = {**ENVIRONMENT, "TF_CONFIG": config, "no_proxy": "localhost"}
            with open(folder / f"{phase}-{index}.log", "w") as log:
                workers.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        yield workers
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def results_of(phase, folder, workers):
    paths = [folder / f"{phase}-{index}.json" for index in range(2)]
    deadline = time.monotonic() + SECONDS
    while not all(path.exists() for path in paths):
        if time.monotonic() > deadline or any(worker.poll() for worker in workers):
            pytest.fail("\n".join(log.read_text()[-3000:] for log in folder.glob(f"{phase}*.log")))
        time.sleep(0.1)
    return [
        {**json.loads(path.read_text()), "log": path.with_suffix(".log").read_text()}
        for path in paths
    ]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("workers")


@pytest.fixture(scope="module")
def killed(folder):
    with started("first", folder) as workers:
        results = results_of("first", folder, workers)
        assert workers[1].poll() is None
        workers[1].kill()
        workers[1].wait()
    return results


@pytest.fixture(scope="module")
def restarted(folder, killed):
    with started("restart", folder) as workers:
        results = results_of("restart", folder, workers)
        assert [worker.wait(SECONDS) for worker in workers] == [0, 0]
    return results


def assert_has_plains_weights(result):
    np.testing.assert_allclose(result["weights"], result["plain"], rtol=1e-5, atol=1e-6)


def test_compilation_fails_on_one_worker_only(killed):
    chief, other = killed
    assert chief["regions"] and not other["regions"]
    assert "guard-fault" not in chief["findings"] + other["findings"]
    assert "[region-plain]" in other["log"] and "[region-plain]" not in chief["log"]
    assert_has_plains_weights(chief)
    assert_has_plains_weights(other)
    assert chief["weights"] == other["weights"]


@pytest.mark.parametrize(
    "trouble, finding",
    [("no compiler", "region-plain"), ("fault", "guard-fault"), ("held back", "not-finite-caught")],
)
def test_trouble_on_one_worker_leaves_all_with_the_same_bits(killed, trouble, finding):
    chief, other = (each["troubles"][trouble] for each in killed)
    assert chief["regions"] and finding not in chief["findings"] and finding in other["findings"]
    assert chief["weights"] == other["weights"]
    np.testing.assert_allclose(chief["weights"], killed[0]["troubles"]["plain"], atol=1e-5)


def test_a_killed_job_restarts_from_its_checkpoint(killed, restarted):
    for result in restarted:
        assert result["regions"]
        assert_has_plains_weights(result)
        np.testing.assert_allclose(result["weights"], killed[0]["plain"], rtol=1e-5, atol=1e-6)
    assert restarted[0]["weights"] == restarted[1]["weights"]


def test_only_the_chief_logs_findings(restarted):
    chief, other = restarted
    assert chief["log"].count("[no-kernel]") == 1, chief["log"]
    assert "keras_xla_guard:" not in other["log"]
    assert "no-kernel" in other["findings"]


def test_no_clock_chooses_a_workers_plan(restarted):
    assert "by a fixed rule" in restarted[0]["log"]


def test_fit(restarted):
    for result in (each["fit"] for each in restarted):
        if "error" in result:
            pytest.skip(f"Plain fit fails on several workers: {result['error']}")
        assert result["regions"]
        assert_has_plains_weights(result)


@needs_combining
@pytest.mark.core
def test_the_example():
    command = [sys.executable, ROOT / "examples" / "two_workers.py", f"--timeout={SECONDS}"]
    done = subprocess.run(
        command, env=ENVIRONMENT, capture_output=True, text=True, timeout=SECONDS + 30
    )
    output = done.stdout + done.stderr
    assert done.returncode == 0, output
    assert output.count("ops in XLA") == 1, output
    endings = [line.partition(": ")[2] for line in output.splitlines() if "weights sum to" in line]
    assert len(endings) == 2 and endings[0] == endings[1], output
    assert float(endings[0].split()[1].rstrip(",")) < 0.1, output
