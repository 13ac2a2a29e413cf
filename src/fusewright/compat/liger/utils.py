"""Stands in for `liger_kernel.utils`."""

from fusewright.compat._device import triton_device_type as infer_device

__all__ = ["PEFT_AVAILABLE", "infer_device", "is_npu_available"]

PEFT_AVAILABLE = True
"""fusewright depends on it."""


def is_npu_available() -> bool:
    return infer_device() == "npu"
