"""The native backend's two extensions."""

from pathlib import Path

from fusewright.extensions import Extension

_SOURCES = Path(__file__).with_name("csrc")

CPU = Extension(
    "fusewright_int8_cpu",
    [_SOURCES / "cpu.cpp"],
    # Without contraction every instruction set rounds alike; without traps, loops with comparisons become vectors.
    cxx_flags=["-ffp-contract=off", "-fno-trapping-math"],
    package=__package__,
)
CUDA = Extension(
    "fusewright_int8_cuda",
    [
        _SOURCES / name
        for name in "cuda.cpp quantize.cu fp8_rows.cu streaming.cu four_bits.cu one_token.cu hopper.cu".split()
    ],
    package=__package__,
    minimum_capability=(8, 0),
)
BY_DEVICE = {"cpu": CPU, "cuda": CUDA}
