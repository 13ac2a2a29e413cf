"""What is installed on the host, found without importing it."""

import importlib.metadata
import importlib.util
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fusewright.runtime import settings

# Vendors ship the `triton` module under their own distribution names.
_TRITON_DISTRIBUTIONS = (
    "triton",
    "pytorch-triton",
    "triton-rocm",
    "pytorch-triton-rocm",
    "triton-xpu",
    "pytorch-triton-xpu",
    "triton-ascend",
    "triton-windows",
)


def is_installed(module: str) -> bool:
    """A bare folder of that name is not the module. flash-attn-4 makes one, to hold `flash_attn.cute`."""
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return False
    return spec is not None and spec.origin is not None


def package_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


@cache
def triton_version() -> str | None:
    """The version of the importable Triton, "unknown" if it has no metadata, or None without one."""
    if not is_installed("triton"):
        return None
    return next(filter(None, map(package_version, _TRITON_DISTRIBUTIONS)), "unknown")


@dataclass(frozen=True)
class Nvcc:
    path: str
    version: str


def _nvcc_candidates() -> Iterator[str | None]:
    for home in settings.current.cuda_homes:
        yield shutil.which("nvcc", path=Path(home, "bin"))
    yield shutil.which("nvcc")
    for entry in sys.path:
        for folder in sorted(Path(entry).glob("nvidia/*/bin")):
            yield shutil.which("nvcc", path=folder)
    yield shutil.which("nvcc", path="/usr/local/cuda/bin")


@cache
def find_nvcc() -> Nvcc | None:
    """The first nvcc that really runs: under CUDA_HOME or CUDA_PATH, on PATH, in a wheel, or in the default toolkit."""
    for path in filter(None, _nvcc_candidates()):
        try:
            output = subprocess.run([path, "--version"], capture_output=True, text=True, timeout=20, check=True).stdout
        except (OSError, subprocess.SubprocessError):
            continue
        if "release " in output:
            return Nvcc(path, output.split("release ")[1].split(",")[0].strip())
    return None
