"""fusewright's own environment variables. They are read once, on import."""

import os
from dataclasses import dataclass

_BUILD_FLAGS = ("CC", "CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")


@dataclass(frozen=True)
class Settings:
    backend: str | None
    """`FUSEWRIGHT_BACKEND`: the backend to force."""
    interpret: bool
    """`TRITON_INTERPRET`: Triton runs kernels in Python, on CPU tensors too."""
    cuda_homes: tuple[str, ...]
    """`CUDA_HOME` and `CUDA_PATH`, where set."""
    jit: bool | None
    """`FUSEWRIGHT_JIT`: whether loading an extension may build it. Unset, it may when somebody asked for it by name."""
    cache: str
    """`FUSEWRIGHT_CACHE`, or fusewright's folder in the user's cache."""
    architectures: str | None
    """`FUSEWRIGHT_CUDA_ARCH`: the GPUs to build for."""
    torch_architectures: str | None
    """`TORCH_CUDA_ARCH_LIST`, which container images set for other packages."""
    cxx: str
    """`CXX`: the C++ compiler's command."""
    build_flags: tuple[str, ...]
    """The other variables that change what a compiler makes, as NAME=value."""


def _text(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _switch(name: str) -> bool | None:
    value = _text(name)
    return None if value is None else value.lower() in ("1", "true", "on", "yes", "y")


def read() -> Settings:
    cache = _text("FUSEWRIGHT_CACHE") or os.path.join(_text("XDG_CACHE_HOME") or "~/.cache", "fusewright")
    return Settings(
        backend=(_text("FUSEWRIGHT_BACKEND") or "").lower() or None,
        interpret=bool(_switch("TRITON_INTERPRET")),
        cuda_homes=tuple(filter(None, map(_text, ("CUDA_HOME", "CUDA_PATH")))),
        jit=_switch("FUSEWRIGHT_JIT"),
        cache=os.path.abspath(os.path.expanduser(cache)),
        architectures=_text("FUSEWRIGHT_CUDA_ARCH"),
        torch_architectures=_text("TORCH_CUDA_ARCH_LIST"),
        cxx=_text("CXX") or "c++",
        build_flags=tuple(f"{name}={_text(name)}" for name in _BUILD_FLAGS if _text(name)),
    )


def child_environment(first_on_path: str, **changes: str) -> dict[str, str]:
    """This process's environment, for a tool that it starts."""
    return {**os.environ, "PATH": os.pathsep.join([first_on_path, os.environ.get("PATH", os.defpath)]), **changes}


current = read()
