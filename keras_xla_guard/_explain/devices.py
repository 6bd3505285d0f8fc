"""The device that a dry run plans for, which this machine need not have."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from typing import Any

import tensorflow as tf

from keras_xla_guard._compat import dry_calls
from keras_xla_guard._diagnose.target import Target, complete_device, is_present
from keras_xla_guard._runtime.trace import current_target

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


def target_for(device: str | None, inputs: list[tf.Tensor]) -> tuple[Target, str]:
    """Also returns the device that is present and stands in for the target's."""
    is_here = device is None or is_present(device)
    with tf.device(device) if device and is_here else contextlib.nullcontext():
        here = current_target(inputs)
    if device is None or is_here:
        return here, here.default_device
    absent = complete_device(device, here.default_device)
    variables = {
        place: home if _stays_on_the_host(inputs[place]) else absent
        for place, home in here.variable_devices.items()
    }
    there = dataclasses.replace(here, default_device=absent, variable_devices=variables)
    return there, here.default_device


def _stays_on_the_host(handle: tf.Tensor) -> bool:
    spec = dry_calls.variable_spec(handle)
    return spec is not None and spec.dtype in _HOST_DTYPES
