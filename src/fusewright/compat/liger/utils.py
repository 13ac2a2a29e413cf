"""Stands in for `liger_kernel.utils`."""

from fusewright.compat._device import triton_device_type as infer_device

__all__ = ["infer_device"]
