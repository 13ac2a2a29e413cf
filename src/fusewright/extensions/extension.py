"""One description of a native extension, from which it is built ahead of time or on demand, and loaded."""

import importlib.util
import os
import re
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fusewright.extensions import binary, builder, cache, compilers
from fusewright.extensions.fingerprint import fingerprint
from fusewright.runtime import settings
from fusewright.runtime.errors import ExtensionError

Paths = Sequence[str | os.PathLike[str]]
Architectures = str | Sequence[str] | None

_loading = threading.RLock()
_loaded: dict[str, tuple[str, Path]] = {}
"""The fingerprint and file of each name. PyTorch aborts the process if a namespace is registered twice."""


class NotBuiltError(ExtensionError):
    """Nothing is wrong: there is no binary yet, and no leave to build one."""


@dataclass(frozen=True)
class Build:
    path: Path
    seconds: float
    cached: bool
    """The cache already held it, or another process has just built it."""


class Extension:
    """C++ or CUDA sources that register ops with `STABLE_TORCH_LIBRARY(<name>, m)`.

    Args:
        name: the ops' namespace, in `torch.ops`.
        sources: `.cpp`, `.cc` and `.cu` files. One `.cu` file makes it a CUDA extension.
        priority: `load_best` takes the highest.
        package: the Python package in which a wheel keeps the prebuilt binary. `build_aot` needs it.
        minimum_capability: the oldest GPU that a CUDA extension runs on.
    """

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
        self._ops: Any = None

    def __repr__(self) -> str:
        return f"Extension({self.name!r})"

    def is_available(self) -> bool:
        """Whether the hardware is here. It never raises."""
        try:
            return self.device_type == "cpu" or bool(self._gpus())
        except Exception:
            return False

    def assert_compatible(self) -> None:
        """Raises `ExtensionError` unless this machine's toolchain can build it. Loading a binary needs none."""
        self._fingerprint()
        cuda = compilers.probe(self.device_type == "cuda").cuda
        if cuda and torch.version.cuda not in (None, cuda.version):
            message = f"nvcc is CUDA {cuda.version} and PyTorch uses {torch.version.cuda}, which usually works"
            warnings.warn(f"{self.name}: {message}", stacklevel=2)

    def build_aot(self, architectures: Architectures = None, *, optional: bool = False) -> Any:
        """An entry for `setup(ext_modules=...)`, which then builds the binary into the wheel.

        The `cmdclass` must be `{"build_ext": fusewright.extensions.aot.BuildExtensions}`. If it is `optional`, a failed
        build only warns.
        """
        from fusewright.extensions.aot import PrebuiltExtension

        if not self.support_aot:
            raise ExtensionError(f"{self.name} is described with support_aot=False")
        if self.package is None:
            raise ExtensionError(f"{self.name} has no package; name the one that is to hold its binary")
        return PrebuiltExtension(self, architectures, optional)

    def build_jit(
        self, architectures: Architectures = None, *, force: bool = False, progress: builder.Progress | None = None
    ) -> Build:
        """Compiles into the cache, unless it already holds this very build and `force` is false.

        Args:
            architectures: such as `["8.0", "sm_90"]`. By default `FUSEWRIGHT_CUDA_ARCH`, or else the GPUs here with
                those in `TORCH_CUDA_ARCH_LIST`.
            progress: called with the number of sources compiled so far, and their total.
        """
        if not self.support_jit:
            raise ExtensionError(f"{self.name} is described with support_jit=False; install a wheel that holds it")
        start = time.perf_counter()
        with self._logged() as log:
            tools, manifest = self._plan(architectures)
            path = cache.entry(self.name, manifest)
            if force or not _is_sound(path):
                with cache.reserved(path):
                    if force or not _is_sound(path):
                        with builder.compiled(self, tools, manifest, log, progress) as library:
                            cache.publish(library, path)
                        return Build(path, time.perf_counter() - start, False)
        return Build(path, time.perf_counter() - start, True)

    def load(self, *, build: bool | None = None) -> Any:
        """Loads the prebuilt binary, or else one from the cache, or else builds one. Returns `torch.ops.<name>`.

        `build` says whether it may compile. By default it may, unless `FUSEWRIGHT_JIT=0`.
        """
        if self._ops is None:
            with _loading:
                self._load(settings.current.jit is not False if build is None else build)
                self._ops = getattr(torch.ops, self.name)
        return self._ops

    def find(self) -> Path | None:
        """The binary that `load` has loaded, or would try first. None if it would have to build one."""
        if self._ops is not None:
            return _loaded[self.name][1]
        return next(self._binaries([], []), None) if self.is_available() else None

    def _load(self, build: bool) -> None:
        current = self._fingerprint()
        if self.name in _loaded:
            if _loaded[self.name][0] != current:
                raise ExtensionError(f"{self.name} is already loaded from other sources; restart Python")
            return
        if not self.is_available():
            raise ExtensionError(self._absence())
        faults: list[str] = []
        mismatches: list[str] = []
        for path in self._binaries(faults, mismatches):
            try:
                return self._open(path, current)
            except ExtensionError as error:
                faults.append(str(error))
        if not (build and self.support_jit):
            gpus = f" --arch {','.join(map(str, self._gpus()))}" if mismatches and self._gpus() else ""
            remedy = (
                f"run `fusewright build {self.name}{gpus}`" if self.support_jit else "install a wheel that holds it"
            )
            message = "; ".join([*faults, *mismatches] or [f"{self.name} is not built"]) + f"; {remedy}"
            if not faults:
                raise NotBuiltError(message)
            with self._logged():
                raise ExtensionError(message)
        path = self.build_jit([str(gpu) for gpu in self._gpus()]).path
        with self._logged():
            self._open(path, current)

    def _open(self, path: Path, current: str) -> None:
        try:
            torch.ops.load_library(str(path))
        except OSError as error:
            raise ExtensionError(f"{path} does not load ({error.__cause__ or error})") from error
        _loaded[self.name] = current, path

    def _binaries(self, faults: list[str], mismatches: list[str]) -> Iterator[Path]:
        """Those that suit this process, best first. The lists receive why the others do not."""
        current = self._fingerprint()
        for path in [*self._prebuilt(), *cache.entries(self.name, current)]:
            try:
                mismatch = binary.read_manifest(path).mismatch(current, self._gpus())
            except ExtensionError as error:
                faults.append(str(error))
                continue
            if mismatch:
                mismatches.append(f"{path} does not suit: {mismatch}")
            else:
                yield path

    def _prebuilt(self) -> list[Path]:
        with suppress(ImportError, ValueError):
            if self.support_aot and self.package and (spec := importlib.util.find_spec(self.package)):
                paths = [Path(folder, f"{self.name}.so") for folder in spec.submodule_search_locations or ()]
                return [path for path in paths if path.exists()]
        return []

    def _gpus(self) -> list[int]:
        return compilers.visible_gpus(self._minimum) if self.device_type == "cuda" else []

    def _absence(self) -> str:
        wanted = f"an NVIDIA GPU of sm_{self._minimum} or later" if self.device_type == "cuda" else "other hardware"
        return f"{self.name} needs {wanted}"

    def _fingerprint(self) -> str:
        options = self.name, builder.COMMON_FLAGS, self.cxx_flags, self.nvcc_flags
        return fingerprint(self.sources, self.include_dirs, options)

    def _plan(self, architectures: Architectures) -> tuple[compilers.Compilers, binary.Manifest]:
        self.assert_compatible()
        tools = compilers.probe(self.device_type == "cuda")
        return tools, binary.Manifest(
            fingerprint=self._fingerprint(),
            abi="{}.{}".format(*binary.STABLE_ABI),
            platform=binary.this_platform(),
            compiler=tools.identity,
            cuda=tools.cuda.version if tools.cuda else None,
            architectures=compilers.choose_architectures(tools.cuda, architectures, self._minimum)
            if tools.cuda
            else [],
        )

    @contextmanager
    def _logged(self) -> Iterator[list[str]]:
        """Writes a failure to a log, after what the block added, and puts the log's path in the error."""
        log: list[str] = []
        try:
            yield log
        except (ExtensionError, OSError) as error:
            header = f"{self.name}, PyTorch {torch.__version__}, CXX={settings.current.cxx}\n"
            path = cache.write_log(self.name, "".join([header, *log, f"{error}\n"]))
            raise ExtensionError(f"{self.name}: {error}" + (f". The log is {path}" if path else "")) from error


def _is_sound(path: Path) -> bool:
    with suppress(ExtensionError):
        return bool(binary.read_manifest(path))
    return False
