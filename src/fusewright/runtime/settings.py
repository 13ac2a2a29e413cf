"""The only reader of the environment. It is read once, on import."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    backend: str | None
    """`FUSEWRIGHT_BACKEND`: the backend to force."""
    interpret: bool
    """`TRITON_INTERPRET`: Triton runs kernels in Python, on CPU tensors too."""
    cuda_homes: tuple[str, ...]
    """`CUDA_HOME` and `CUDA_PATH`, where set."""


def read() -> Settings:
    return Settings(
        backend=os.environ.get("FUSEWRIGHT_BACKEND", "").strip().lower() or None,
        interpret=os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y"),
        cuda_homes=tuple(os.environ[name] for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)),
    )


current = read()
