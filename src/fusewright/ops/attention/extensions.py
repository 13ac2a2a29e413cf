"""The native backend's extension."""

from pathlib import Path

from fusewright.extensions import Extension

CUDA = Extension(
    "fusewright_attention_cuda",
    [Path(__file__).with_name("csrc") / name for name in ("ops.cpp", "passes.cu")],
    package=__package__,
    minimum_capability=(8, 0),  # its kernels are empty except on sm_90, as the delta rule's are
)
