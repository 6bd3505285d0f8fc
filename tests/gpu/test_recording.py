"""The HLO that `benchmarks.gpu` carries to another machine."""

import re
import subprocess
import sys

from benchmarks.gpu import files


def test_each_form_of_a_step_travels_with_all_its_arguments(tmp_path, pytestconfig):
    command = [sys.executable, "-m", "benchmarks.gpu.record_steps", tmp_path]
    subprocess.run([*command, "--only", "tiny-dense"], cwd=pytestconfig.rootpath, check=True)
    forms = files.read(tmp_path / "tiny-dense.xz")
    assert forms.keys() == {"stock", "guard"}
    for (program,) in forms.values():
        entry = program.hlo.partition("\nENTRY")[2]
        assert len(re.findall(r" parameter\(\d+\)", entry)) == len(program.calls[0])
        # Six weights, each with Adam's two moments.
        assert len(program.updated) >= 18
