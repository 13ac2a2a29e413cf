"""The device question that Liger and FLA both ask."""

from fusewright.runtime.device import default_device


def triton_device_type() -> str:
    """PyTorch's name for the device that Triton targets: "cuda" on ROCm too, "xpu" or "npu", and "cpu" without one."""
    kind = default_device().type
    return kind if kind in ("cuda", "xpu", "npu") else "cpu"
