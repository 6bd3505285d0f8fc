"""Each example runs as a user would run it, in XLA, and gets the right answer."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def run_example(name):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, f"examples/{name}.py"],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout
    for fallback in ("guard-fault", "region-plain", "wrong-result", "runs without XLA"):
        assert fallback not in done.stdout, done.stdout
    return done.stdout


def share_in_xla(output, step):
    found = re.search(rf"{step} runs (?:all [\d,]+|([\d,]+) of ([\d,]+)) ops in XLA", output)
    assert found, output
    if found[1] is None:
        return 1.0
    return int(found[1].replace(",", "")) / int(found[2].replace(",", ""))


def accuracy(output):
    return float(re.search(r"Test accuracy: ([\d.]+)%", output)[1])


def test_digits_cnn():
    output = run_example("digits_cnn")
    assert re.search(r"jit_compile=True:\n(.*\n)*?(Keras turns XLA off|\w+Error: )", output), output
    assert share_in_xla(output, "the training step") > 0.7
    assert 'layer "rotate"' in output
    assert accuracy(output) > 90


def test_deepfm_loop():
    output = run_example("deepfm_loop")
    assert share_in_xla(output, "train_step`") > 0.6
    assert "Unique" in output
    losses = [float(loss) for loss in re.findall(r"Epoch \d: loss (\S+)", output)]
    assert len(losses) == 3
    assert losses[-1] < losses[0] / 2


def test_video_time_distributed():
    output = run_example("video_time_distributed")
    assert share_in_xla(output, "the training step") > 0.9
    assert accuracy(output) > 90


def test_saved_model_predict():
    output = run_example("saved_model_predict")
    assert share_in_xla(output, "`") > 0.5
    assert "[string-op]" in output
    assert float(re.search(r"from the plain graph: (\S+)", output)[1]) < 1e-4
