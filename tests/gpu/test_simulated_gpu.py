"""TensorFlow's real placer, partitioner and copy paths, on one and on two simulated GPUs."""

import pathlib
import shutil
import sys

import pytest
import tensorflow as tf
from support import run_python

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="The simulated GPU needs Linux."),
    pytest.mark.skipif(not shutil.which("cc"), reason="The simulated GPU needs a C compiler."),
    pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="This build has no GPU kernels."),
]
SCENARIOS = """
    iterator_of_a_dataset_made_in_the_step
    iterator_of_a_dataset_passed_in
    iterator_in_a_nested_function_and_a_branch
    step_without_a_flag_never_waits
    step_with_a_flag_waits_once
    unwatched_steps_wait_once_for_each_block
    missing_compiler_is_no_ops_fault
    gpu_without_tf32_gets_no_looser_tolerance
    doctor_names_the_device_that_has_no_compiler""".split()


def printed_with(gpus):
    code = (
        "import sys; sys.path.insert(0, sys.argv[1]); from scenarios import run; run(sys.argv[2:])"
    )
    folder = pathlib.Path(__file__).parent
    return run_python(code, folder, *SCENARIOS, SIMULATED_GPUS=str(gpus), CUDA_VISIBLE_DEVICES="-1")


@pytest.mark.core
@pytest.mark.parametrize("gpus", [1, 2])
def test_placement_waits_and_a_missing_compiler(gpus):
    printed = printed_with(gpus)
    assert [name for name in SCENARIOS if f"\n{name} passed" not in printed] == [], printed
