"""Stands in for `liger_kernel.utils`."""

from fusewright.runtime.device import default_device

__all__ = ["infer_device"]


def infer_device() -> str:
    """The type of the device that Triton targets: "cuda" on ROCm too, "xpu" or "npu", and "cpu" without one."""
    kind = default_device().type
    return kind if kind in ("cuda", "xpu", "npu") else "cpu"
