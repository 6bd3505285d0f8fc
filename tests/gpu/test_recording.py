"""The HLO that `benchmarks.gpu` carries to another machine."""

import re

import numpy as np

from benchmarks import workloads
from benchmarks.gpu import files, record_steps


def test_each_form_of_a_step_travels_with_all_its_arguments(tmp_path):
    job = workloads.tiny_dense(np.random.default_rng(0))
    files.write(tmp_path / "step.xz", record_steps.record(job, "train"))
    forms = files.read(tmp_path / "step.xz")
    assert forms.keys() == {"stock", "guard", "unverified"}
    for (program,) in forms.values():
        entry = program.hlo.partition("\nENTRY")[2]
        assert len(re.findall(r" parameter\(\d+\)", entry)) == len(program.calls[0])
        assert len(program.updated) >= 3 * len(job.model.trainable_variables)
