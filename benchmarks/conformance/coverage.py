"""Which of the ops in XLA's registry have a case, and why the others have none."""

from __future__ import annotations

import tensorflow as tf
from tensorflow.python.framework import kernels

from benchmarks.conformance.cases import families

UNREACHABLE = {
    "XLA's own operations, with no plain kernel to compare with": """
        AssignVariableXlaConcatND ReadVariableXlaSplitND XlaAllReduce XlaBroadcastHelper
        XlaCallModule XlaConcatND XlaConv XlaConvV2 XlaCustomCall XlaCustomCallV2 XlaDequantize
        XlaDot XlaDotV2 XlaDynamicSlice XlaDynamicUpdateSlice XlaEinsum XlaGather XlaIf
        XlaKeyValueSort XlaOptimizationBarrier XlaPad XlaRecv XlaReduce XlaReducePrecision
        XlaReduceScatter XlaReduceWindow XlaRemoveDynamicDimensionSize XlaReplicaId
        XlaRngBitGenerator XlaScatter XlaSelectAndScatter XlaSelfAdjointEig XlaSend XlaSetBound
        XlaSetDynamicDimensionSize XlaSharding XlaSort XlaSplitND XlaSpmdFullToShardShape
        XlaSpmdShardToFullShape XlaSvd XlaVariadicReduce XlaVariadicReduceV2 XlaVariadicSort
        XlaWhile""",
    "Made by the runtime or by Grappler, and never in a traced graph": """
        _Arg _ArrayToList _EagerConst _FusedBatchNormEx _FusedConv2D _ListToArray _Retval
        _UnaryOpsComposition _XlaAotOnlyVarHandleOp""",
    "They carry no values of their own, or belong to TensorFlow 1, and stay outside XLA": """
        ControlTrigger DeviceIndex FakeParam StackCloseV2 StackPopV2 StackPushV2 StackV2
        SymbolicGradient TensorArrayCloseV3 TensorArrayConcatV3 TensorArrayGatherV3
        TensorArrayGradV3 TensorArrayReadV3 TensorArrayScatterV3 TensorArraySizeV3
        TensorArraySplitV3 TensorArrayV3 TensorArrayWriteV3""",
    "They need several replicas, and stay outside XLA": """
        CollectiveAssignGroupV2 CollectiveReduceV2""",
    "Their state is hidden, and the guard replaces them with stateless ops that have cases": """
        RandomStandardNormal RandomUniform RandomUniformInt TruncatedNormal""",
    "Only the converters for quantized models make them, and they stay outside XLA": """
        StochasticCastToInt UniformDequantize UniformQuantize UniformQuantizedAdd
        UniformQuantizedClipByValue UniformQuantizedConvolution UniformQuantizedDot
        UniformRequantize""",
}


def unreachable_ops() -> set[str]:
    return {op for ops in UNREACHABLE.values() for op in ops.split()}


def ops_with_cases() -> set[str]:
    return {op for cases in families().values() for case in cases for op in case.ops}


def registered_ops() -> set[str]:
    """The ops that XLA has a kernel for, on a CPU or a GPU. This starts TensorFlow's runtime."""
    tf.constant(0.0)  # The lists stay empty until an eager op has run.
    found = kernels.get_all_registered_kernels().kernel
    return {each.op for each in found if each.device_type in ("XLA_CPU_JIT", "XLA_GPU_JIT")}


def unknown_ops() -> set[str]:
    return registered_ops() - ops_with_cases() - unreachable_ops()
