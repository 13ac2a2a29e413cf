"""The native backend's extension."""

from pathlib import Path

from fusewright.extensions import Extension

CUDA = Extension(
    "fusewright_kda_cuda",
    [Path(__file__).with_name("csrc") / name for name in ("ops.cpp", "prepare.cu", "scan.cu", "gradients.cu")],
    package=__package__,
    # Its kernels are empty except on sm_90. It builds for the others so that one list of GPUs serves every extension.
    minimum_capability=(8, 0),
)
