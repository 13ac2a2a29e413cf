"""What an extension is made of and what it needs. Both ways of building it start from this."""

import hashlib
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

from fusewright.extensions import binary, compilers
from fusewright.runtime.errors import ExtensionError

Paths = Sequence[str | os.PathLike[str]]

COMMON_FLAGS = ("-O3", "-DTORCH_TARGET_VERSION=0x{:02x}{:02x}000000000000".format(*binary.STABLE_ABI))
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*["<]([^">\r\n]+)[">]', re.MULTILINE)


class Description:
    """The part of an `Extension` that neither builds nor loads."""

    def __init__(
        self,
        name: str,
        sources: Paths,
        *,
        priority: int = 1,
        include_dirs: Paths = (),
        cxx_flags: Sequence[str] = (),
        nvcc_flags: Sequence[str] = (),
        support_aot: bool = True,
        support_jit: bool = True,
        package: str | None = None,
        minimum_capability: tuple[int, int] = (7, 5),
    ) -> None:
        """The sources use only PyTorch's stable ABI, `torch/csrc/stable` as of 2.10.

        Args:
            name: the ops' namespace, in `torch.ops`.
            sources: `.cpp`, `.cc` and `.cu` files. One `.cu` file makes it a CUDA extension.
            priority: `load_best` takes the highest.
            package: the Python package in which a wheel keeps the prebuilt binary. `build_aot` needs it.
            minimum_capability: the oldest GPU that a CUDA extension runs on.
            support_aot, support_jit: whether it may be built into a wheel, and into the cache.
        """
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)):
            raise ValueError(f"name is {name!r}; it becomes a C++ namespace, so use letters, digits and underscores")
        lists = {"sources": sources, "include_dirs": include_dirs, "cxx_flags": cxx_flags, "nvcc_flags": nvcc_flags}
        for argument, value in lists.items():
            if isinstance(value, str | os.PathLike):
                raise TypeError(f"{argument} is {value!r}; pass a list")
        self.name, self.priority, self.package = name, priority, package
        self.sources = tuple(Path(source).resolve() for source in sources)
        self.include_dirs = tuple(Path(folder).resolve() for folder in include_dirs)
        self.cxx_flags, self.nvcc_flags = tuple(cxx_flags), tuple(nvcc_flags)
        self.support_aot, self.support_jit = support_aot, support_jit
        self.minimum_capability = minimum_capability
        if not self.sources or len({source.with_suffix("") for source in self.sources}) < len(self.sources):
            raise ValueError(f"sources is {list(sources)}; give at least one, and no two that differ only in suffix")
        self.device_type = "cuda" if any(source.suffix == ".cu" for source in self.sources) else "cpu"
        self._minimum = 10 * minimum_capability[0] + minimum_capability[1]

    def __repr__(self) -> str:
        return f"Extension({self.name!r})"

    def is_available(self) -> bool:
        """Whether the hardware is here. It never raises. Override it for other hardware."""
        try:
            return self.device_type == "cpu" or bool(self._gpus())
        except Exception:
            return False

    def assert_compatible(self) -> None:
        """Raises `ExtensionError` unless this machine's toolchain can build it. Loading a binary needs none.

        An nvcc of another minor version than PyTorch's CUDA only warns.
        """
        self._fingerprint()
        cuda = compilers.probe(self.device_type == "cuda").cuda
        if cuda and torch.version.cuda not in (None, cuda.version):
            message = f"nvcc is CUDA {cuda.version} and PyTorch uses {torch.version.cuda}, which usually works"
            warnings.warn(f"{self.name}: {message}", stacklevel=2)

    def _gpus(self) -> list[int]:
        return compilers.visible_gpus(self._minimum) if self.device_type == "cuda" else []

    def absence(self) -> str:
        wanted = f"an NVIDIA GPU of sm_{self._minimum} or later" if self.device_type == "cuda" else "other hardware"
        return f"{self.name} needs {wanted}"

    def _fingerprint(self) -> str:
        options = self.name, COMMON_FLAGS, self.cxx_flags, self.nvcc_flags
        return _hash_sources(self.sources, self.include_dirs, options)


def _hash_sources(sources: Sequence[Path], include_dirs: Sequence[Path], options: object) -> str:
    """Covers the sources, and each header that they reach beside themselves or in `include_dirs`.

    It does not depend on where the files lie, so that a wheel can move.
    """
    digest = hashlib.sha256(repr(options).encode())
    files, seen = list(sources), set(sources)
    for file in files:  # the list grows as headers are found
        try:
            text = file.read_bytes()
        except OSError as error:
            raise ExtensionError(f"the source {file} cannot be read ({error.strerror})") from error
        digest.update(f"{file.name} {len(text)} ".encode() + text)
        for name in _INCLUDE.findall(text):
            for folder in (file.parent, *include_dirs):
                header = (folder / name.decode(errors="replace")).resolve()
                if header not in seen and header.is_file():
                    seen.add(header)
                    files.append(header)
    return digest.hexdigest()[:16]
