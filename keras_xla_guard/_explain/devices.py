"""The device that a dry run plans for, which this machine need not have."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

import tensorflow as tf

from keras_xla_guard._compat import dry_calls
from keras_xla_guard._diagnose.target import Target, complete_device, is_present
from keras_xla_guard._run.trace import Trace

_DEVICE = re.compile(r"/?(?:device:)?(CPU|GPU)(?::(\d+))?", re.IGNORECASE)
# TensorFlow keeps variables of these types on the host.
_HOST_DTYPES = (tf.int32, tf.string)


def parse_device(device: Any) -> str | None:
    if device is None:
        return None
    match = _DEVICE.fullmatch(device) if isinstance(device, str) else None
    if match is None:
        raise ValueError(f'`device` must be "CPU", "GPU" or None. Received: device={device!r}')
    return f"/device:{match[1].upper()}:{match[2] or 0}"


def target_for(device: str | None, trace: Trace, inputs: list[tf.Tensor]) -> Target:
    if device is None:
        return trace.target(inputs)
    if is_present(device):
        with tf.device(device):
            return trace.target(inputs)
    here = trace.target(inputs)
    absent = complete_device(device, here.default_device)
    variables = {
        arg: here.variable_devices[arg] if dry_calls.variable_dtype(t) in _HOST_DTYPES else absent
        for arg, t in zip(trace.graph.args, inputs, strict=True)
        if arg in here.variable_devices
    }
    return dataclasses.replace(here, default_device=absent, variable_devices=variables)
