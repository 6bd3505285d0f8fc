"""Why XLA must not get an op as it is, as far as its type alone tells.

A log has no more than the type, so `why` reads this too. It needs no TensorFlow.
"""

from __future__ import annotations

import functools
import re

from keras_xla_guard._graph.op_types import PYTHON_CALLS, is_collective, is_pipeline

# The size of the result depends on the values of the inputs. XLA's dynamic shapes give wrong
# results or abort the process, so these are padded or stay outside.
_DATA_SIZED = frozenset(
    """Where Unique UniqueV2 UniqueWithCounts UniqueWithCountsV2 DynamicPartition ListDiff
    NonMaxSuppressionV2 NonMaxSuppressionV3 NonMaxSuppressionV5""".split()
)
_SAMPLERS = re.compile(
    r"Random(?!GammaGrad)|Multinomial|TruncatedNormal|CandidateSampler|^Stateful(Uniform|Standard)"
    r"|SampleDistortedBoundingBox|StatelessShuffle|StochasticCast"
)
_OUTPUT = re.compile("^Print|Summary|^Write|^Save|^Timestamp|^Debug(?!Gradient)")
_ON_STRINGS = re.compile("String|Regex|^Unicode|^Substr|^ReduceJoin")


@functools.cache
def finding_for(op: str) -> str | None:
    """The id of the finding for every op of this type, if they all have one."""
    kinds = {
        "python-callback": op in PYTHON_CALLS,
        "input-pipeline": is_pipeline(op),
        "collective": is_collective(op),
        "lookup-table": "Table" in op,
        "side-effect": _OUTPUT.search(op),
        "string-op": _ON_STRINGS.search(op),
        "dynamic-size": op in _DATA_SIZED,
        "random-sampler": _SAMPLERS.search(op),
    }
    return next((finding for finding, applies in kinds.items() if applies), None)
