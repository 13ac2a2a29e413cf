"""The native backend's extension."""

from pathlib import Path

from fusewright.extensions import Extension

CUDA = Extension(
    "fusewright_glu_cuda",
    [
        Path(__file__).with_name("csrc") / name
        for name in ("ops.cpp", "product.cu", "fp8_product.cu", "span_product.cu")
    ],
    package=__package__,
    minimum_capability=(8, 0),  # its kernels are empty except on sm_90, as the delta rule's are
)
ACTIVATIONS = ("silu", "gelu_tanh")
"""In the order of csrc/call.h."""
BAND_ROWS = 2048
"""The tiles of so many rows walk across together, so that their inputs stay in L2."""
