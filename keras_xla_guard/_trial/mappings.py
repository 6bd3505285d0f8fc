"""On a CPU, XLA maps memory for its kernels, frees none of it, and crashes at Linux's limit."""

from __future__ import annotations

from keras_xla_guard import _host as host
from keras_xla_guard._diagnose.target import device_type
from keras_xla_guard._report.findings import Finding

# The rest is left to the script, and to the steps that only XLA can run.
_MOST_SHARE_OF_MAPPINGS = 0.8
NO_ROOM_FOR_CODE = Finding(
    "region-plain",
    detail="This process is near the system's limit on memory mappings, vm.max_map_count.",
)


def has_room_for_code(device: str) -> bool:
    if device_type(device) != "CPU":
        return True
    return host.share_of_mappings_in_use() < _MOST_SHARE_OF_MAPPINGS
