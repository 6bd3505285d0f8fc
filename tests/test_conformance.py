"""A quick part of the conformance sweep. `make conformance` runs all of it."""

import pytest

from benchmarks.conformance import coverage
from benchmarks.conformance.cases import families
from benchmarks.conformance.probing import Status, run_probe

CASES = [case for cases in families().values() for case in cases]
# Ops and compositions that stock XLA gets wrong on some values.
MENDED = """Sqrt Rsqrt Reciprocal RealDiv DivNoNan Maximum Minimum FloorDiv MaxPool3D Selu Relu6
    FusedBatchNormV3 FakeQuantWithMinMaxVars ExtractImagePatches OneHot Softmax TopKV2""".split()


@pytest.mark.core
def test_the_sweep_knows_every_op_of_this_tensorflow():
    assert not coverage.unknown_ops()


def test_no_op_is_both_swept_and_unreachable():
    assert not coverage.ops_with_cases() & coverage.unreachable_ops()


@pytest.mark.core
@pytest.mark.parametrize("op", MENDED)
@pytest.mark.cpu_only("On hard values the simulator's kernels do as a CPU's, and not as a card's.")
def test_a_mended_op_agrees_on_hard_values(op):
    case = next(case for case in CASES if op in case.ops)
    results = [run_probe(probe) for probe in case.probes() if probe.dtype == case.dtypes[0]]
    assert any(result.status is Status.COMPARED and result.compared for result in results)
    assert [result.unexplained for result in results] == [{}] * len(results)


def test_the_sweep_finds_a_fault_that_a_mild_batch_hides(miscompile):
    miscompile("SqrtGrad", lambda op, *inputs: op.keep(*inputs))
    case = next(case for case in CASES if "Sqrt" in case.ops)
    probe = next(p for p in case.probes() if p.is_gradient and p.dtype == "float32")
    kinds = run_probe(probe).unexplained
    assert "zeros" in kinds and "mild" not in kinds


@pytest.mark.parametrize("factor", [1.0, 1.05])
def test_products_that_cancel_are_told_from_a_wrong_product(factor, miscompile):
    miscompile("MatMul", lambda op, *inputs: op.keep(*inputs)[0] * factor)
    case = next(case for case in CASES if case.name == "MatMul/large")
    kinds = run_probe(next(p for p in case.probes() if p.dtype == "float16")).unexplained
    assert kinds == {} if factor == 1 else {"mild", "integer limits"} <= set(kinds)
